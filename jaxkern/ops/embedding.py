"""The embedding lookup."""

import dataclasses
from collections.abc import Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import rows
from jaxkern.ops.sum_rows import SumRows, table_rows
from jaxkern.pytree import node
from jaxkern.qarray import Operand, QArray, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype


@node
class EmbeddingLookup(Op):
    ids: jax.Array
    table: Operand
    offset: jax.Array | None
    out: ResultFormat

    name = "embedding_lookup"
    batched = ("ids",)

    def results(self) -> dict[str, Result]:
        return {"out": Result((*self.ids.shape, self.table.shape[1]), self.out)}

    def reference(self) -> dict[str, jax.Array]:
        row, present = table_rows(self.ids, self.offset, self.table.shape[0])
        row = jnp.where(present, row, 0)
        if isinstance(self.table, QArray):
            values = codec.decode(jax.tree.map(lambda leaf: leaf[row], self.table.broadcast()))
        else:
            values = self.table[row]
        return {"out": jnp.where(present[..., None], values, 0)}

    def obstacle(self, card: Card) -> str | None:
        return rows.size_obstacle(table=self.table, **self.results())

    def drawback(self, card: Card) -> str | None:
        return rows.narrow_drawback(self.table.shape)

    def launch(self, card: Card) -> Outputs:
        operands = {"table": self.table, "ids": self.ids, "offset": self.offset}
        return custom_call(self.name, operands, self.results(), self.ids.shape)

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated:
        of_tangent = dataclasses.replace(self, table=moving["table"])
        return self.bind(implementation), of_tangent.bind(implementation)

    def transpose(self, cotangents: Arrays, implementation: str | None) -> Outputs:
        out, count = ResultFormat(self.table.dtype), self.table.shape[0]
        sums = SumRows(cotangents["out"], self.ids, self.offset, out, count, self.ids.ndim)
        return {"table": sums.bind(implementation)["out"]}


def _offset(offset: Any) -> jax.Array:
    wide = checks.wide_integers("offset", offset)
    checks.shape("offset", wide.shape, (), "a scalar")
    if not isinstance(wide, jax.core.Tracer) and abs(int(wide)) > checks.INT32.max:
        raise ValueError(f"offset must fit in int32, got {wide}")
    return checks.integers("offset", wide)


def _ids(ids: Any) -> jax.Array:
    """As int32. An id too large for that becomes the smallest, which is in no table."""
    wide = checks.wide_integers("ids", ids)
    narrow = checks.integers("ids", wide)
    if not checks.exceeds_int32(wide.dtype):
        return narrow
    return jnp.where(wide > checks.INT32.max, checks.INT32.min, narrow)


@jitted_when_eager
def embedding_lookup(
    table: ArrayLike | QArray,
    ids: ArrayLike,
    *,
    offset: ArrayLike = 0,
    dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Returns row `ids - offset` of `table`, or zeros where the table has no such row.

    Args:
        table: `[rows, width]`, a float array or a QArray.
        ids: Integers of any shape. The result is `[*ids.shape, width]`.
        offset: The id of the table's first row. It may be traced.
        dtype: The result's. By default the table's, or bfloat16 for a QArray.
        axis_name: Inside `shard_map`, the mesh axis over which the rows are split. Each shard adds
            its own offset, and the results are summed.
        implementation: As for `quantize`.

    >>> jk.embedding_lookup(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, -1])).tolist()
    [[3.0, 4.0], [0.0, 0.0]]
    """
    table = operand("table", table, 2, "[rows, width]")
    if table.ndim != 2 or table.shape[0] == 0:
        raise ValueError(f"table must be [rows, width] with at least one row, got {table.shape}")
    dtype = first_float_dtype(table) if dtype is None else dtype
    out = ResultFormat(checks.dtype("dtype", dtype, checks.FLOATS))

    start = None
    if axis_name is not None or not (isinstance(offset, int) and offset == 0):
        start = _offset(offset)
        if axis_name is not None:
            start += jax.lax.axis_index(axis_name) * table.shape[0]
    op = EmbeddingLookup(_ids(ids), table, start, out)
    values = cast(jax.Array, op.bind(implementation)["out"])
    return values if axis_name is None else jax.lax.psum(values, axis_name)
