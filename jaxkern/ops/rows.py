"""What ops on rows share: the formats that kernels take, and skipping padded rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.qarray import Operand, QArray
from jaxkern.results import Result

MAX_EXTENT = 2**30  # kMaxExtent in ffi/common/call.h


def _grid_obstacle(value: Any, width: int, symmetric: bool) -> str | None:
    if value.dtype == checks.INT4:
        return "is int4"
    if not symmetric:
        return "is asymmetric"
    if value.group_size is not None and value.group_size < width:
        return f"has groups of {value.group_size}"
    return None


def _obstacle(value: Operand | Result) -> str | None:
    if not all(isinstance(size, int) for size in value.shape):
        return "has a symbolic shape"
    if max(math.prod(value.shape[:-1]), value.shape[-1]) > MAX_EXTENT:
        return "has more than 2**30 rows or columns"
    if isinstance(value, QArray):
        return _grid_obstacle(value, value.shape[-1], value.offset is None)
    if not isinstance(value, Result) or (fmt := value.format.quantized) is None:
        return None
    if fmt.full_range:
        return "has full_range"
    if fmt.premultiply is not None:
        return "has premultiply"
    if fmt.scale is not None and fmt.scale.size != 1:
        return "has more than one static scale"
    return _grid_obstacle(fmt, value.shape[-1], fmt.symmetric)


def format_obstacle(**matrices: Operand | Result | None) -> str | None:
    """Kernels take floats, and symmetric 8-bit codes with one scale or one for each row."""
    for name, value in matrices.items():
        if value is not None and (found := _obstacle(value)):
            return f"{name} {found}, which no kernel takes"
    return None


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
