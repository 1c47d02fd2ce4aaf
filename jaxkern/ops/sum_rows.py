"""The gradient of taking rows by index, as from an embedding table or a sequence."""

import math
from typing import cast

import jax
import jax.numpy as jnp

from jaxkern import checks, codec, partitioning
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.extension import custom_call
from jaxkern.op import Arrays, Op, Outputs
from jaxkern.ops import rows
from jaxkern.pytree import node, static
from jaxkern.results import INDICES, Result, ResultFormat

# These two are in ffi/tokens/sum_rows.h.
_STRETCHES = (16, 256)
_MAX_WIDTH = 2**23
_SORT_FLOATS = 2**18  # With one more for each id, more than CUB's sort asks for.
# Where fewer devices split the ids than could, each holds the sums of several shards.
_MOST_IN_COPIES = 2**29


def table_rows(ids: jax.Array, offset: jax.Array | None, count: int) -> tuple[jax.Array, jax.Array]:
    """Each id's row among `count`, and whether there is such a row."""
    start = 0 if offset is None else offset
    # The difference may wrap in int32, but not in uint32 once it is known not to be negative.
    row = (ids - start).astype(jnp.uint32)
    return row, (ids >= start) & (row < count)


@node
class SumRows(Op):
    """Adds up the entries of `x` that have the same id, in float32."""

    x: jax.Array  # [*ids.shape, ...]
    ids: jax.Array
    offset: jax.Array | None
    out: ResultFormat
    count: int = static()  # The rows of a sum.
    axes: int = static()  # How many of the last axes of `ids` go into one sum.

    name = "sum_rows"
    batched = ("x", "ids")

    @property
    def _batch(self) -> Shape:
        return self.ids.shape[: self.ids.ndim - self.axes]

    @property
    def _each(self) -> Shape:
        return self.x.shape[self.ids.ndim :]

    def results(self) -> dict[str, Result]:
        return {"out": Result((*self._batch, self.count, *self._each), self.out)}

    def reference(self) -> Arrays:
        def one(x: jax.Array, ids: jax.Array) -> jax.Array:
            sums = jnp.zeros((self.count, *self._each), jnp.float32)
            row, present = table_rows(ids, self.offset, self.count)
            places = jnp.where(present, row, self.count)
            return sums.at[places].add(codec.decode(x), mode="drop") if self.count else sums

        for _ in self._batch:
            one = jax.vmap(one)
        return {"out": one(self.x, self.ids)}

    def transpose(self, cotangents: Arrays, implementation: str | None) -> None:
        return None

    def obstacle(self, card: Card) -> str | None:
        width = math.prod(self._each)
        x, out = (*self.ids.shape, width), (*self._batch, self.count, width)
        if found := rows.size_obstacle(x=Result(x, self.out), out=Result(out, self.out)):
            return found
        if not (self.x.size and self.count and width <= _MAX_WIDTH):
            return f"x is {self.x.shape}, and the kernel takes rows of 1 to 2**23 values"
        return None

    def launch(self, card: Card) -> Outputs:
        # Without a batch, each shard of the ids has a sum of its own.
        shards = 1 if self._batch else partitioning.shards(self.ids.shape)
        if shards > 1 and shards * self.count * math.prod(self._each) > _MOST_IN_COPIES:
            return self.encoded(self.reference())
        batch = self._batch or (shards,)
        ids = self.ids.reshape(*batch, -1)
        extra = -math.prod(self._each) % 8
        x = rows.pad_last(self.x.reshape(*ids.shape, -1), extra)
        entries, width = x.shape[-2:]
        floats = ResultFormat(checks.F32)
        results = {
            "out": Result((*batch, self.count, width), self.out if shards == 1 else floats),
            "order": Result((*ids.shape, 4), INDICES),
            "bounds": Result((*batch, self.count, 2), INDICES),
            "partials": Result((*batch, sum(-(-entries // n) for n in _STRETCHES), width), floats),
            "storage": Result((_SORT_FLOATS + ids.size,), floats),
        }
        operands = {"x": x, "ids": ids, "offset": self.offset}
        out = cast(jax.Array, custom_call(self.name, operands, results, batch)["out"])
        out = out if shards == 1 else out.sum(axis=0).astype(self.out.dtype)
        return {"out": rows.pad_last(out, -extra).reshape(self.results()["out"].shape)}
