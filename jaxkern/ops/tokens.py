"""Taking tokens out of their sequences, and putting them back."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.meshes import sharded_as
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import rows
from jaxkern.ops.sum_rows import SumRows
from jaxkern.pytree import node
from jaxkern.results import Result, ResultFormat

_FEW_TOKENS = 32  # Up to this many, comparing all pairs is the faster way to find repeats.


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

    def _each_sequence(self, f: Any, *arrays: jax.Array) -> Any:
        for _ in range(self._axis):
            f = jax.vmap(f)
        return f(*arrays)

    def obstacle(self, card: Card) -> str | None:
        dtype = self.x.dtype
        if jax.dtypes.itemsize_bits(dtype) % 8:
            return f"x is {dtype}, and the kernel moves whole bytes"

        def as_bytes(shape: Shape) -> Result:
            *tokens, values = self._flat(shape)
            return Result((*tokens, values * dtype.itemsize), ResultFormat(checks.INT8))

        return rows.size_obstacle(x=as_bytes(self.x.shape), part=as_bytes(self._part_shape))

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated | None:
        if self.x.dtype not in checks.FLOATS or self._length == 0:
            return None
        tangents: dict[str, Any] = {
            name: moving[name] if name in moving else jnp.zeros_like(getattr(self, name))
            for name in self.batched
            if name != "indices"
        }
        return self.bind(implementation), dataclasses.replace(self, **tangents).bind(implementation)


@node
class GatherTokens(_MoveTokens):
    name = "gather_tokens"
    batched = ("x", "indices")

    def results(self) -> dict[str, Result]:
        return {"out": Result(self._part_shape, ResultFormat(self.x.dtype))}

    def reference(self) -> dict[str, jax.Array]:
        if self._length == 0:
            return {"out": jnp.zeros(self._part_shape, self.x.dtype)}
        return {"out": self._each_sequence(_take, self.x, self._places())}

    def launch(self, card: Card) -> Outputs:
        operands = {"x": self.x.reshape(self._flat(self.x.shape)), "indices": self.indices}
        part = Result(self._flat(self._part_shape), ResultFormat(self.x.dtype))
        out = custom_call(self.name, operands, {"out": part}, self.indices.shape[:-1])["out"]
        return {"out": out.reshape(self._part_shape)}

    def transpose(self, cotangents: Arrays, implementation: str | None) -> Outputs:
        out = ResultFormat(self.x.dtype)
        sums = SumRows(cotangents["out"], self.indices, None, out, self._length, axes=1)
        return {"x": sums.bind(implementation)["out"]}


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
            _, wins = _last_writers(places, self._length)
            beyond = self._length + jnp.arange(places.size, dtype=places.dtype)
            places = jnp.where(wins, places, beyond)
            return x.at[places].set(part, mode="drop", unique_indices=True)

        if self._length == 0:
            return {"out": self.x}
        return {"out": self._each_sequence(scatter, self.x, self.part, self._places())}

    def launch(self, card: Card) -> Outputs:
        x, part = (array.reshape(self._flat(array.shape)) for array in (self.x, self.part))
        results = {
            "out": Result(x.shape, ResultFormat(x.dtype)),
            "scratch": Result(x.shape[:-1], ResultFormat(self.indices.dtype)),
        }
        operands = {"x": x, "part": part, "indices": self.indices}
        out = custom_call(self.name, operands, results, x.shape[:-2], {"x": "out"})["out"]
        return {"out": out.reshape(self.x.shape)}

    def transpose(self, cotangents: Arrays, implementation: str | None) -> Outputs:
        def one(cotangent: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_replaced, wins = _last_writers(places, self._length)
            is_replaced = jnp.expand_dims(is_replaced, range(1, cotangent.ndim))
            # XLA fuses this into the sum with the gradient of a gather.
            return jnp.where(is_replaced, 0, cotangent), jnp.where(wins, places, -1)

        cotangent, places = cotangents["out"], self._places()
        shardings = tuple(jax.typeof(x).sharding for x in (cotangent, places))
        each = sharded_as(lambda *arrays: self._each_sequence(one, *arrays), shardings)
        x, winners = each(cotangent, places)
        return {"x": x, "part": GatherTokens(cotangent, winners).bind(implementation)["out"]}


def _take(x: jax.Array, places: jax.Array) -> jax.Array:
    return x.at[places].get(mode="fill", fill_value=0)


def _last_writers(places: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Whether each token of a sequence is named, and whether each place is the last to name its."""
    order = jnp.arange(1, places.size + 1, dtype=places.dtype)
    last = jnp.zeros(length, places.dtype).at[places].max(order, mode="drop")
    if isinstance(places.size, int) and places.size <= _FEW_TOKENS:
        # XLA then drops that scatter, unless the first result is used.
        is_overwritten = jnp.triu(places[:, None] == places, 1).any(axis=1)
        return last > 0, (places < length) & ~is_overwritten
    return last > 0, _take(last, places) == order


def _part_shape(x: jax.Array, indices: jax.Array) -> Shape:
    return (*indices.shape, *x.shape[indices.ndim :])


def require_numbers(name: str, x: jax.Array) -> None:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} must hold numbers or booleans, got {x.dtype}")


def _checked(x: Any, indices: Any) -> tuple[jax.Array, jax.Array]:
    x, indices = checks.array("x", x), checks.token_indices(indices)
    require_numbers("x", x)
    if x.ndim < indices.ndim or x.shape[: indices.ndim - 1] != indices.shape[:-1]:
        raise ValueError(
            f"indices must be [batch, keep] for an x of shape [batch, length, ...], got "
            f"{indices.shape} for {x.shape}"
        )
    return x, indices


@jitted_when_eager
def gather_tokens(
    x: ArrayLike, indices: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """Takes each sequence's own tokens: `[batch, length, ...]` to `[batch, keep, ...]`.

    Args:
        x: An array of any dtype.
        indices: `[batch, keep]`, where `batch` may be any number of dimensions. An index outside
            `[0, length)` gives zeros.
        implementation: As for `quantize`.

    >>> jk.gather_tokens(jnp.array([[10, 11, 12]]), jnp.array([[2, 0, -1]]))
    Array([[12, 10,  0]], dtype=int32)
    """
    return cast(jax.Array, GatherTokens(*_checked(x, indices)).bind(implementation)["out"])


@jitted_when_eager
def scatter_tokens(
    x: ArrayLike, part: ArrayLike, indices: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """Returns `x` with the tokens at `indices` replaced by those of `part`.

    An index outside `[0, length)` replaces nothing, and of a repeated index the last one counts.
    Under `jit` the other tokens are not copied, unless `x` is still needed.

    Args:
        x, indices, implementation: As for `gather_tokens`.
        part: `[batch, keep, ...]`, in the dtype of `x`.

    >>> jk.scatter_tokens(jnp.array([[10, 11, 12]]), jnp.array([[7]]), jnp.array([[1]]))
    Array([[10,  7, 12]], dtype=int32)
    """
    x, indices = _checked(x, indices)
    part = checks.array("part", part)
    checks.shape("part", part.shape, _part_shape(x, indices), "a token of x for each index")
    checks.dtype("part", part.dtype, [x.dtype])
    return cast(jax.Array, ScatterTokens(x, indices, part).bind(implementation)["out"])
