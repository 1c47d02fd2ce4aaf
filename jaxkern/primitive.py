"""Turns the description of an op into a JAX primitive with all of its rules."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxkern import checks, dispatch
from jaxkern.meshes import sharded_as
from jaxkern.qarray import Operand, QArray
from jaxkern.results import Result

Outputs = dict[str, Operand]


class Op:
    """One call of an op. A subclass is a pytree `node` whose fields are the checked arguments.

    The shape rule and `obstacle` see abstract values in place of the arrays.
    """

    name: ClassVar[str]
    # The fields whose leading dimensions are the batch. Results are sharded like the first.
    batched: ClassVar[tuple[str, ...]]
    # The names of the leaves in them that may have size 1 in a batch dimension.
    broadcasting: ClassVar[tuple[str, ...]] = ("scale", "offset")
    keeps_columns: ClassVar[bool] = True  # If not, the last axis of a result is never sharded.
    is_fused: ClassVar[bool] = False  # Whether `split` takes the place of `reference`.
    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = _define(cls.name)

    def results(self) -> dict[str, Result]:
        """The shape rule."""
        raise NotImplementedError

    def reference(self) -> dict[str, jax.Array]:
        """The definition and the fallback: each result before it is rounded to its format.

        A fused op has `split` instead.
        """
        raise NotImplementedError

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

    @property
    def splits_to_differentiate(self) -> bool:
        return self.is_fused

    def bind(self, implementation: str | None) -> Outputs:
        checks.one_of("implementation", implementation, dispatch.IMPLEMENTATIONS)
        leaves, tree = jax.tree.flatten(self)
        call = Call(tree, implementation, jax.default_matmul_precision.value, dispatch.planned())
        outputs = self.primitive.bind(*_vary_together(leaves), call=call)
        return jax.tree.unflatten(jax.tree.structure(_abstract_results(self)), outputs)


class Call(NamedTuple):
    """The one parameter of every primitive."""

    tree: Any
    implementation: str | None
    # The settings at trace time, which may be over when lowering starts.
    precision: str | None
    planned: dispatch.Capability | None

    def op(self, leaves: Sequence[Any]) -> Op:
        return self.tree.unflatten(leaves)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.precision), dispatch.plan_for(self.planned):
            yield

    def why_fallback(self, op: Op, platform: str) -> str | None:
        with self._settings():
            return dispatch.why_fallback(op, self.implementation, platform)

    def fallback(self, *leaves: jax.Array) -> list[jax.Array]:
        op = self.op(leaves)
        with self._settings(), jax.numpy_rank_promotion("allow"):
            values = op.reference()
            return jax.tree.leaves(
                {name: result.format.encode(values[name]) for name, result in op.results().items()}
            )

    def kernel(self, *leaves: jax.Array) -> list[jax.Array]:
        with self._settings():
            return jax.tree.leaves(self.op(leaves).launch(dispatch.target_card()))

    def split(self, *leaves: jax.Array) -> list[jax.Array]:
        with self._settings():
            return jax.tree.leaves(self.op(leaves).split(self.implementation))

    def __repr__(self) -> str:
        return f"Call(implementation={self.implementation!r})"


def _define(name: str) -> Primitive:
    primitive = Primitive(f"jaxkern_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(
        lambda *leaves, call: primitive.bind(*leaves, call=call), static_argnames="call"
    )

    def eager(*leaves: jax.Array, call: Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*leaves, call=call)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, functools.partial(_lower, False))
    mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cuda")
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    return primitive


def _vary_together(leaves: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, casts all operands to the same varying axes."""
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    union = frozenset().union(*varying)
    return [
        leaf if own == union else jax.lax.pcast(leaf, tuple(sorted(union - own)), to="varying")
        for leaf, own in zip(leaves, varying, strict=True)
    ]


def _abstract_results(op: Op) -> dict[str, Any]:
    return {name: result.abstract() for name, result in op.results().items()}


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    op = call.op(avals)
    lead = jax.tree.leaves(getattr(op, op.batched[0]))[0]

    def like_lead(result: jax.ShapeDtypeStruct) -> Any:
        shape = result.shape if op.keeps_columns else result.shape[:-1]
        shared = zip(lead.sharding.spec, lead.shape, shape, strict=False)
        spec = PartitionSpec(*(axis if old == new else None for axis, old, new in shared))
        sharding = lead.sharding.update(spec=spec)
        return lead.update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
        )

    return [like_lead(result) for result in jax.tree.leaves(_abstract_results(op))]


def _lower(for_cuda: bool, context: Any, *operands: Any, call: Call) -> Any:
    op = call.op(context.avals_in)
    others = [platform for platform in context.module_context.platforms if platform != "cuda"]
    reason = call.why_fallback(op, "cuda" if for_cuda else others[0])
    if reason and call.implementation == "cuda":
        raise ValueError(f'{op.name} cannot run with implementation="cuda": {reason}')

    # The shape rule has settled the shardings, so the body is traced without them.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        otherwise = call.split if op.is_fused else call.fallback
        rule = mlir.lower_fun(otherwise if reason else call.kernel)
        return rule(context.replace(avals_in=plain), *operands)


def _paths(op: Op) -> list[list[str]]:
    """For each leaf, the names that lead to it."""
    paths = (path for path, _ in jax.tree.leaves_with_path(op))
    return [jax.tree_util.keystr(path, simple=True, separator=".").split(".") for path in paths]


def _batch(
    primitive: Primitive, axis: Any, leaves: Sequence[jax.Array], dims: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    def bind(*operands: jax.Array) -> list[jax.Array]:
        return primitive.bind(*operands, call=call)

    if all(dim is None for dim in dims):
        outputs = bind(*leaves)
        return outputs, [None] * len(outputs)

    op = call.op(leaves)
    paths = _paths(op)
    mapped = {path[0] for path, dim in zip(paths, dims, strict=True) if dim is not None}
    if op.is_fused and op.batched[0] not in mapped:
        outputs = jax.vmap(call.split, tuple(dims))(*leaves)
        return outputs, [0] * len(outputs)
    if not mapped.issubset(op.batched):
        outputs = _loop(bind, leaves, dims)
        return outputs, [0] * len(outputs)

    def to_front(path: list[str], leaf: jax.Array, dim: int | None) -> jax.Array:
        if path[0] not in op.batched:
            return leaf
        if dim is None and path[-1] in op.broadcasting:
            return leaf[None]
        return batching.bdim_at_front(leaf, dim, axis.size, axis.explicit_mesh_axis)

    outputs = bind(*map(to_front, paths, leaves, dims))
    # A static scale is the same for the whole batch.
    out_dims = [0 if output.shape[0] == axis.size else None for output in outputs]
    return [o[0] if dim is None else o for o, dim in zip(outputs, out_dims, strict=True)], out_dims


def _loop(
    bind: Callable[..., list[jax.Array]], leaves: Sequence[jax.Array], dims: Sequence[int | None]
) -> list[jax.Array]:
    """One call for each example, since a kernel takes a single set of weights."""
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(lambda one: bind(*replaced(leaves, one)), mapped)


def replaced(leaves: Sequence[jax.Array], new: dict[int, jax.Array]) -> list[jax.Array]:
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


def moving_tangents(tangents: Sequence[Any]) -> dict[int, jax.Array]:
    """By their index, those that are not known to be zero."""
    return {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


def _jvp(
    primitive: Primitive, leaves: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    op = call.op(leaves)
    constant = [isinstance(getattr(op, path[0]), QArray) for path in _paths(op)]
    moving = {i: tangent for i, tangent in moving_tangents(tangents).items() if not constant[i]}
    if moving and any(result.format.quantized for result in op.results().values()):
        raise TypeError(
            f"{op.name} has a quantized result, which cannot be differentiated. Keep the result "
            "in a float dtype and round it with jaxkern.fake_quantize."
        )
    primals = {i: leaves[i] for i in moving}
    if moving and op.splits_to_differentiate:
        return jax.jvp(lambda floats: call.split(*replaced(leaves, floats)), [primals], [moving])
    outputs = primitive.bind(*leaves, call=call)
    if not moving:
        return outputs, [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]

    def reference(floats: dict[int, jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
        return call.fallback(*replaced(leaves, floats))

    # As in the lowering, the reference ignores shardings.
    reference = sharded_as(reference, [jax.typeof(output).sharding for output in outputs])
    _, derivatives = jax.jvp(lambda floats: reference(floats, leaves), [primals], [moving])
    return outputs, derivatives
