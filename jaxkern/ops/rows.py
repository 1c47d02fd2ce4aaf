"""What ops on rows share: the sizes that kernels take, and skipping padded rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.qarray import Operand, QArray, assemble, group_shape
from jaxkern.results import Result, ResultFormat

MAX_EXTENT = 2**30  # kMaxExtent in ffi/common/operands.h
_ALWAYS_HELD = 8000
_SHORTEST_PART = 2048


def size_obstacle(**matrices: Operand | Result | None) -> str | None:
    """Why a kernel cannot index one of these."""
    for name, value in matrices.items():
        if value is None:
            continue
        if not all(isinstance(size, int) for size in value.shape):
            return f"{name} has a symbolic shape, which no kernel takes"
        fmt = value.format.quantized if isinstance(value, Result) else None
        groups = group_shape(value.shape, fmt.group_size if fmt else None)
        if max(math.prod(groups), *value.shape[-1:]) > MAX_EXTENT:
            return f"{name} has more than 2**30 rows, columns or groups, which no kernel takes"
    return None


def narrow_drawback(shape: Shape) -> str | None:
    """For kernels that only copy or dequantize. They spend most of such a row on its two ends."""
    if shape[-1] % 8 and shape[-1] < 128:
        return f"rows of {shape[-1]} are short and no multiple of 8, so XLA is faster"
    return None


def scratch(shape: Shape, span: int) -> dict[str, Result]:
    """What a kernel needs in order to reduce spans of a row that may be too long for a block.

    `ffi/common/row/parts.cuh` cuts them into parts, and keeps up to 8 floats for each.
    """
    if span <= _ALWAYS_HELD:
        return {}
    parts = (*group_shape(shape, span), -(-span // _SHORTEST_PART))
    return {"scratch": Result((*parts, 8), ResultFormat(checks.F32))}


def pad_last(x: Operand, extra: int) -> Operand:
    """Adds zeros to each row, or with a negative `extra` cuts it. A QArray has no groups."""
    if extra == 0:
        return x
    if isinstance(x, QArray):
        return assemble(pad_last(x.qvalue, extra), x.scale, x.offset, x.group_size)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, extra, 0)])


def batch(shape: Shape, lengths: jax.Array | None) -> Shape:
    """The leading dimensions that can be split, for an op on rows."""
    return shape[:-1] if lengths is None else lengths.shape


def row_lengths(lengths: Any, shape: Shape) -> jax.Array | None:
    if lengths is not None and len(shape) < 2:
        raise ValueError(f"lengths needs an x of shape [..., rows, width], got {shape}")
    return checks.lengths("lengths", lengths, shape[:-2])


def is_real(lengths: jax.Array, rows: int) -> jax.Array:
    """`[..., rows]`, true at the first `lengths` rows."""
    return jnp.arange(rows) < lengths[..., None]


def without_padding(x: Operand, lengths: jax.Array | None) -> Operand:
    """Clears the padded rows. They may hold NaN, which would reach the weights' gradients."""
    if lengths is None:
        return x
    real = is_real(lengths, x.shape[-2])[..., None]
    return jax.tree.map(lambda leaf: jnp.where(real, leaf, jnp.zeros((), leaf.dtype)), x)
