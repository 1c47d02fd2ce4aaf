"""Quantizing and dequantizing."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.formats import Format, as_format
from jaxkern.op import Op, Outputs
from jaxkern.ops import rows
from jaxkern.pytree import node, unchecked_replace
from jaxkern.qarray import Operand, QArray, assemble, group_length, operand
from jaxkern.results import Result, ResultFormat, result_format


@node
class _Convert(Op):
    x: Operand
    lengths: jax.Array | None
    out: ResultFormat

    batched = ("x", "lengths")

    def results(self) -> dict[str, Result]:
        return {"out": Result(self.x.shape, self.out)}

    def reference(self) -> dict[str, jax.Array]:
        return {"out": codec.decode(self.x)}

    def obstacle(self, card: Card) -> str | None:
        return rows.size_obstacle(x=self.x, **self.results())


@node
class Dequantize(_Convert):
    name = "dequantize"

    def drawback(self, card: Card) -> str | None:
        size = cast(QArray, self.x).group_size
        if size and size < min(8, self.x.shape[-1]):
            return f"groups of {size} are shorter than the kernel's vectors, so XLA is faster"
        return rows.narrow_drawback(self.x.shape)

    def launch(self, card: Card) -> Outputs:
        return custom_call(self.name, {"x": self.x}, self.results(), self.x.shape[:-1])


@node
class Quantize(_Convert):
    name = "quantize"

    def launch(self, card: Card) -> Outputs:
        fmt, width = cast(Format, self.out.quantized), self.x.shape[-1]
        group = group_length(width, fmt.group_size) if self.out.measured else width
        batch = rows.batch(self.x.shape, self.lengths)
        if self.out.dtype == checks.INT4 and (width % 2 or group % 2 or group < 8):
            # Two groups may share a byte, and the smallest are written by the byte, so the codes
            # are packed afterwards.
            wide = Quantize(self.x, self.lengths, ResultFormat(checks.INT8, fmt)).launch(card)
            q = cast(QArray, wide["out"])
            packed = {"out": Result(q.shape, ResultFormat(checks.INT4))}
            operands = {"x": q.qvalue, "lengths": self.lengths}
            codes = custom_call("pack_int4", operands, packed, batch)["out"]
            return {"out": assemble(codes, q.scale, q.offset, q.group_size)}

        results = self.results() | (rows.scratch(self.x.shape, group) if self.out.measured else {})
        outputs = custom_call("quantize", {"x": self.x, "lengths": self.lengths}, results, batch)
        return {"out": outputs["out"]}


@node
class FakeQuantize(Quantize):
    name = "fake_quantize"


def as_floats(x: Operand, dtype: np.dtype, card: Card) -> jax.Array:
    """Launches the dequantizer for a QArray. Floats stay as they are."""
    if not isinstance(x, QArray):
        return x
    return cast(jax.Array, Dequantize(x, None, ResultFormat(dtype)).launch(card)["out"])


def tile_format(out: ResultFormat, measuring: np.dtype) -> ResultFormat:
    """What a kernel that never sees a whole row writes for `out`.

    That is `out` itself if it is float, or 8-bit with one static scale. Otherwise it is floats for
    the quantizer: `measuring` if a symmetric 8-bit scale for each row is all that is missing.
    """
    fmt = out.quantized
    if fmt is None:
        return out
    if fmt.dtype != checks.INT4:
        if fmt.scale is not None and fmt.scale.size == 1 and fmt.premultiply is None:
            return out
        if fmt.scale is None and fmt.symmetric and not fmt.full_range and not fmt.group_size:
            return ResultFormat(measuring)
    return ResultFormat(checks.F32)


def finish_format(
    written: Operand, out: ResultFormat, lengths: jax.Array | None, card: Card
) -> Operand:
    """Launches the quantizer if a kernel had to write floats in place of codes."""
    if isinstance(written, QArray) or out.quantized is None:
        return written
    return Quantize(written, lengths, out).launch(card)["out"]


@jitted_when_eager
def quantize(
    x: ArrayLike,
    fmt: Format | DTypeLike,
    *,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> QArray:
    """Rounds floats to codes, half to even.

    Args:
        x: `[..., width]`.
        fmt: A `Format`. A bare dtype stands for a measured, symmetric scale for each row.
        lengths: `x.shape[:-2]`: how many leading rows of each matrix are real. The others are
            skipped and hold arbitrary values.
        implementation: "cuda", "xla", or None for whichever should be faster.

    >>> jk.quantize(jnp.ones((4, 64)), jnp.int8)
    QArray(int8[4, 64], scale=[4, 1])
    """
    x = checks.floats("x", x)
    checks.rank("x", x.shape, 1, "[..., width]")
    out = result_format("fmt", as_format("fmt", fmt), x.shape, x.dtype)
    op = Quantize(x, rows.row_lengths(lengths, x.shape), out)
    return cast(QArray, op.bind(implementation)["out"])


@jitted_when_eager
def dequantize(
    q: QArray, dtype: DTypeLike = jnp.float32, *, implementation: str | None = None
) -> jax.Array:
    """Returns `qvalue * scale + offset` in the shape of `q`, rounded from float32 to `dtype`.

    >>> jk.dequantize(jk.QArray(jnp.int8([1, -2]), scale=0.5))
    Array([ 0.5, -1. ], dtype=float32)
    """
    if not isinstance(q, QArray):
        raise TypeError(f"q must be a QArray, got {type(q).__name__}")
    out = ResultFormat(checks.dtype("dtype", dtype, checks.FLOATS))
    return cast(jax.Array, Dequantize(operand("q", q), None, out).bind(implementation)["out"])


@jitted_when_eager
def fake_quantize(
    x: ArrayLike, fmt: Format | DTypeLike, *, implementation: str | None = None
) -> jax.Array:
    """`dequantize(quantize(x, fmt))` in the dtype of `x`, with a straight-through gradient.

    The gradient is zero where a static scale clamps. The scale itself is a constant.

    >>> jk.fake_quantize(jnp.array([0.7, 100.0]), jk.Format(jnp.int8, scale=0.5))
    Array([ 0.5, 63.5], dtype=float32)
    """
    x = checks.floats("x", x)
    checks.rank("x", x.shape, 1, "[..., width]")
    fmt = cast(Format, result_format("fmt", as_format("fmt", fmt), x.shape, x.dtype).quantized)
    values = x if fmt.premultiply is None else codec.decode(x) * codec.decode(fmt.premultiply)
    plain = unchecked_replace(fmt, premultiply=None)
    return _straight_through(implementation, values, plain).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _straight_through(implementation: str | None, x: jax.Array, fmt: Format) -> jax.Array:
    op = FakeQuantize(x, None, ResultFormat(x.dtype, fmt))
    return cast(jax.Array, op.bind(implementation)["out"])


@_straight_through.defjvp
def _straight_through_jvp(
    implementation: str | None, primals: tuple[jax.Array, Format], tangents: tuple[jax.Array, Any]
) -> tuple[jax.Array, jax.Array]:
    (x, fmt), (tangent, _) = primals, tangents
    if fmt.scale is not None:
        codes = codec.decode(x) / codec.spread(
            jnp.atleast_1d(fmt.scale), fmt.group_size, x.shape[-1]
        )
        lowest, highest = codec.code_range(fmt)
        half_step = 16 if fmt.dtype == checks.FP8 else 0.5  # Nearer than this is only rounding.
        clamped = (codes < lowest - half_step) | (codes >= highest + half_step)
        tangent = jnp.where(clamped, 0, tangent)
    return _straight_through(implementation, x, fmt), tangent
