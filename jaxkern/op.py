"""The base class of ops: what each one has to say about itself."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from jax.extend.core import Primitive

from jaxkern import checks, dispatch
from jaxkern.primitive import Call, abstract_results, define, jvp_at, leaf_paths, vary_together
from jaxkern.qarray import Operand
from jaxkern.results import Result

Outputs = dict[str, Operand]
Arrays = dict[str, jax.Array]
Differentiated = tuple[Outputs, Outputs]  # Results, and their tangents.


class Op:
    """One call of an op. A subclass is a pytree `node` whose fields are the checked arguments.

    The shape rule and `obstacle` see abstract values in place of the arrays.
    """

    name: ClassVar[str]
    # The fields whose leading dimensions are the batch. Without any, `vmap` maps the reference.
    batched: ClassVar[tuple[str, ...]]
    # The names of the leaves in them that may have size 1 in a batch dimension.
    broadcasting: ClassVar[tuple[str, ...]] = ("scale", "offset")
    keeps_columns: ClassVar[bool] = True  # If not, the last axis of a result is never sharded.
    is_fused: ClassVar[bool] = False  # Whether `split` takes the place of `reference`.
    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = define(cls.name)

    def lead(self) -> Any:
        """The array that the results are sharded like."""
        return jax.tree.leaves(getattr(self, self.batched[0]))[0]

    def results(self) -> dict[str, Result]:
        """The shape rule."""
        raise NotImplementedError

    def reference(self) -> dict[str, jax.Array]:
        """The definition and the fallback: each result before it is rounded to its format.

        A fused op has `split` instead.
        """
        raise NotImplementedError

    def encoded(self, values: Arrays) -> Outputs:
        """The results, from values such as those of `reference`."""
        return {name: result.format.encode(values[name]) for name, result in self.results().items()}

    def obstacle(self, card: dispatch.Card) -> str | None:
        """Why no kernel can run this call on `card`, or None if one can."""
        raise NotImplementedError

    def drawback(self, card: dispatch.Card) -> str | None:
        """Why its kernel runs only if "cuda" is asked for, or None if it is the default."""
        return None

    def launch(self, card: dispatch.Card) -> Outputs:
        """Traces the custom calls."""
        raise NotImplementedError

    def split(self, implementation: str | None) -> Outputs:
        """A fused op's results, from the ops that it joins.

        They run in its place where only some have a kernel, where a `vmap` leaves the first of
        them unmapped, and under differentiation, which needs what passes between them.
        """
        raise NotImplementedError

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated | None:
        """Forward mode. With None a fused op splits, and any other takes `tangents`.

        Args:
            moving: The tangents that are not known to be zero, by paths such as "visible.bias".
        """
        return None

    def transpose(self, cotangents: Arrays, implementation: str | None) -> Outputs | None:
        """The gradients of the arguments that the op is linear in, by their paths.

        Those arguments are abstract, and cotangents that are known to be zero are left out. With
        None, the reference is transposed.
        """
        raise NotImplementedError(f"{self.name} has no transpose; use jax.vjp")

    def tangents(self, moving: Arrays) -> Arrays:
        """Those of the results, from the reference."""
        leaves, call = self._flattened(None)
        places = {".".join(path): i for i, path in enumerate(leaf_paths(self))}
        by_place = {places[n]: x.astype(leaves[places[n]].dtype) for n, x in moving.items()}
        return self.by_name(jvp_at(call.on_any_mesh, leaves, by_place)[1])

    def bind(self, implementation: str | None) -> Outputs:
        checks.one_of("implementation", implementation, dispatch.IMPLEMENTATIONS)
        leaves, call = self._flattened(implementation)
        return self.by_name(self.primitive.bind(*vary_together(leaves), call=call))

    def _flattened(self, implementation: str | None) -> tuple[list[Any], "Call"]:
        leaves, tree = jax.tree.flatten(self)
        precision = jax.default_matmul_precision.value
        return leaves, Call(tree, implementation, precision, dispatch.planned())

    def by_name(self, leaves: Sequence[Any]) -> Any:
        """The results, or their tangents, from the primitive's flat list."""
        return jax.tree.unflatten(jax.tree.structure(abstract_results(self)), leaves)
