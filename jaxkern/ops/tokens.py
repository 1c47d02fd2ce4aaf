"""Taking tokens out of their sequences, and putting them back."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.extension import custom_call
from jaxkern.ops import rows
from jaxkern.primitive import Op, Outputs
from jaxkern.pytree import node
from jaxkern.results import Result, ResultFormat


@node
class _MoveTokens(Op):
    x: jax.Array  # [*batch, length, ...]
    indices: jax.Array  # [*batch, keep]

    @property
    def _axis(self) -> int:
        return self.indices.ndim - 1

    @property
    def _length(self) -> int:
        return self.x.shape[self._axis]

    @property
    def _part_shape(self) -> Shape:
        return _part_shape(self.x, self.indices)

    def _flat(self, shape: Shape) -> Shape:
        """With one axis for all that a token holds."""
        return (*shape[: self._axis + 1], math.prod(shape[self._axis + 1 :]))

    def _places(self) -> jax.Array:
        """The indices, with negative ones beyond the end, where JAX does not wrap them."""
        return jnp.where(self.indices < 0, self._length, self.indices)

    def _each_sequence(self, f: Any, *arrays: jax.Array) -> dict[str, jax.Array]:
        for _ in range(self._axis):
            f = jax.vmap(f)
        return {"out": f(*arrays)}

    def obstacle(self, card: Card) -> str | None:
        dtype = self.x.dtype
        if jax.dtypes.itemsize_bits(dtype) % 8:
            return f"x is {dtype}, and the kernel moves whole bytes"

        def as_bytes(shape: Shape) -> Result:
            *tokens, values = self._flat(shape)
            return Result((*tokens, values * dtype.itemsize), ResultFormat(checks.INT8))

        return rows.size_obstacle(x=as_bytes(self.x.shape), part=as_bytes(self._part_shape))


@node
class GatherTokens(_MoveTokens):
    name = "gather_tokens"
    batched = ("x", "indices")

    def results(self) -> dict[str, Result]:
        return {"out": Result(self._part_shape, ResultFormat(self.x.dtype))}

    def reference(self) -> dict[str, jax.Array]:
        if self._length == 0:
            return {"out": jnp.zeros(self._part_shape, self.x.dtype)}
        return self._each_sequence(
            lambda x, places: x.at[places].get(mode="fill", fill_value=0), self.x, self._places()
        )

    def launch(self, card: Card) -> Outputs:
        operands = {"x": self.x.reshape(self._flat(self.x.shape)), "indices": self.indices}
        part = Result(self._flat(self._part_shape), ResultFormat(self.x.dtype))
        out = custom_call(self.name, operands, {"out": part})["out"]
        return {"out": out.reshape(self._part_shape)}


@node
class ScatterTokens(_MoveTokens):
    part: jax.Array

    name = "scatter_tokens"
    batched = ("x", "indices", "part")

    def results(self) -> dict[str, Result]:
        return {"out": Result(self.x.shape, ResultFormat(self.x.dtype))}

    def reference(self) -> dict[str, jax.Array]:
        def scatter(x: jax.Array, part: jax.Array, places: jax.Array) -> jax.Array:
            # XLA lets any of a repeated index win, so all but the last move beyond the end.
            order = jnp.arange(len(places), dtype=places.dtype)
            last = jnp.zeros(len(x), places.dtype).at[places].max(order, mode="drop")
            wins = last.at[places].get(mode="fill", fill_value=-1) == order
            places = jnp.where(wins, places, len(x) + order)
            return x.at[places].set(part, mode="drop", unique_indices=True)

        if self._length == 0:
            return {"out": self.x}
        return self._each_sequence(scatter, self.x, self.part, self._places())

    def launch(self, card: Card) -> Outputs:
        x, part = (array.reshape(self._flat(array.shape)) for array in (self.x, self.part))
        results = {
            "out": Result(x.shape, ResultFormat(x.dtype)),
            "scratch": Result(x.shape[:-1], ResultFormat(self.indices.dtype)),
        }
        operands = {"x": x, "part": part, "indices": self.indices}
        out = custom_call(self.name, operands, results, overwrites={"x": "out"})["out"]
        return {"out": out.reshape(self.x.shape)}


def _part_shape(x: jax.Array, indices: jax.Array) -> Shape:
    return (*indices.shape, *x.shape[indices.ndim :])


def _checked(x: Any, indices: Any) -> tuple[jax.Array, jax.Array]:
    x, indices = checks.array("x", x), checks.token_indices(indices)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"x must hold numbers or booleans, got {x.dtype}")
    if x.ndim < indices.ndim or x.shape[: indices.ndim - 1] != indices.shape[:-1]:
        raise ValueError(
            f"indices must be [batch, keep] for an x of shape [batch, length, ...], got "
            f"{indices.shape} for {x.shape}"
        )
    return x, indices


def gather_tokens(
    x: ArrayLike, indices: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """Takes each sequence's own tokens: `[batch, length, ...]` to `[batch, keep, ...]`.

    Args:
        x: An array of any dtype.
        indices: `[batch, keep]`, where `batch` may be any number of dimensions. An index outside
            `[0, length)` gives zeros.
        implementation: As for `quantize`.

    >>> gather_tokens(jnp.array([[10, 11, 12]]), jnp.array([[2, 0, -1]]))
    Array([[12, 10,  0]], dtype=int32)
    """
    return cast(jax.Array, GatherTokens(*_checked(x, indices)).bind(implementation)["out"])


def scatter_tokens(
    x: ArrayLike, part: ArrayLike, indices: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """Returns `x` with the tokens at `indices` replaced by those of `part`.

    An index outside `[0, length)` replaces nothing, and of a repeated index the last one counts.
    Under `jit` the other tokens are not copied, unless `x` is still needed.

    Args:
        x, indices, implementation: As for `gather_tokens`.
        part: `[batch, keep, ...]`, in the dtype of `x`.

    >>> scatter_tokens(jnp.array([[10, 11, 12]]), jnp.array([[7]]), jnp.array([[1]]))
    Array([[10,  7, 12]], dtype=int32)
    """
    x, indices = _checked(x, indices)
    part = checks.array("part", part)
    checks.shape("part", part.shape, _part_shape(x, indices), "a token of x for each index")
    checks.dtype("part", part.dtype, [x.dtype])
    return cast(jax.Array, ScatterTokens(x, indices, part).bind(implementation)["out"])
