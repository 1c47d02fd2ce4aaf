"""Derivatives whose reverse mode is a kernel.

An op's tangents come from a linear op, whose transpose is the backward pass. `custom_vjp` would
rule out forward mode. Both are ops like any other, so they have higher derivatives.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import codec
from jaxkern.dispatch import Card
from jaxkern.op import Arrays, Op, Outputs
from jaxkern.ops import rows
from jaxkern.primitive import unforced
from jaxkern.pytree import node, static
from jaxkern.results import Result, ResultFormat


@node
class Backward(Op):
    """The gradients of some arguments of `forward`. A subclass has the kernel."""

    forward: Any
    saved: Outputs  # Results of the forward pass. Only the kernel reads them.
    cotangents: Arrays  # "out", and any other that is not known to be zero.
    wanted: tuple[tuple[str, np.dtype], ...] = static()  # An argument, and its gradient's dtype.

    batched = ()

    def lead(self) -> Any:
        return self.forward.lead()

    def results(self) -> dict[str, Result]:
        return {
            name: Result(getattr(self.forward, name).shape, ResultFormat(dtype))
            for name, dtype in self.wanted
        }

    def reference(self) -> Arrays:
        def forward(floats: Arrays) -> Arrays:
            values = dataclasses.replace(self.forward, **floats).reference()
            return {name: values[name] for name in self.cotangents}

        _, pull_back = jax.vjp(forward, {n: getattr(self.forward, n) for n, _ in self.wanted})
        lengths = getattr(self.forward, "lengths", None)
        real = {n: rows.without_padding(x, lengths) for n, x in self.cotangents.items()}
        return cast(Arrays, pull_back(jax.tree.map(codec.decode, real))[0])

    def transpose(self, cotangents: Arrays, implementation: str | None) -> None:
        return None

    def rounded(self, gradients: dict[str, Any]) -> Outputs:
        """The results, from at least the wanted gradients in any shape and dtype."""
        return {
            name: gradients[name].reshape(result.shape).astype(result.format.dtype)
            for name, result in self.results().items()
        }

    @classmethod
    def tangents_of(
        cls, forward: Op, moving: Arrays, implementation: str | None, saved: Outputs | None = None
    ) -> Outputs:
        """Those of the results of `forward`. In `moving` they may be coarser than its arguments."""
        return _Tangents(forward, saved or {}, moving, cls).bind(unforced(implementation))


@node
class _Tangents(Op):
    forward: Op
    saved: Outputs
    moving: Arrays
    backward: type[Backward] = static()

    name = "tangents"
    batched = ()

    def lead(self) -> Any:
        return self.forward.lead()

    def results(self) -> dict[str, Result]:
        return self.forward.results()

    def reference(self) -> Arrays:
        return self.forward.tangents(self.moving)

    def obstacle(self, card: Card) -> str | None:
        return "forward mode has no kernel"

    def transpose(self, cotangents: Arrays, implementation: str | None) -> Outputs:
        if "out" not in cotangents:
            out = self.results()["out"]
            cotangents = cotangents | {"out": jnp.zeros(out.shape, out.format.dtype)}
        wanted = tuple((name, tangent.dtype) for name, tangent in self.moving.items())
        gradients = self.backward(self.forward, self.saved, cotangents, wanted).bind(implementation)
        return {f"moving.{name}": gradient for name, gradient in gradients.items()}
