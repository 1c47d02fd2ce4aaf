"""The definition of quantizing and dequantizing, in `jnp`. Every op's reference uses it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.formats import Format
from jaxkern.qarray import Operand, QArray, assemble, group_length, group_shape


def spread(term: jax.Array, group_size: int | None, width: int) -> jax.Array:
    """From a term for each group to one that broadcasts against the values."""
    if group_size is None or term.shape[-1] == 1:
        return term
    return jnp.repeat(term, group_size, axis=-1)[..., :width]


def codes_of(q: QArray) -> jax.Array:
    """Its codes, in a form that XLA's matmul can safely read.

    On a GPU, XLA fuses int4 into a matmul. With a short last group its compiler then crashes, and
    at full float32 precision the sums are wrong (JAX 0.11.2).
    """
    has_short_group = q.group_size and q.shape[-1] % q.group_size
    if q.dtype == checks.INT4 and (has_short_group or jax.default_matmul_precision.value):
        wide, barrier = q.qvalue.astype(jnp.int8), jax.lax.optimization_barrier
        return jax.lax.platform_dependent(wide, cpu=lambda codes: codes, default=barrier)
    return q.qvalue


def decode(x: Operand) -> jax.Array:
    """The float32 values of a float array or a QArray."""
    if not isinstance(x, QArray):
        return x.astype(jnp.float32)
    values = codes_of(x).astype(jnp.float32) * spread(x.scale, x.group_size, x.shape[-1])
    return values if x.offset is None else values + spread(x.offset, x.group_size, x.shape[-1])


@jax.jit
def relative_error(got: Operand, expected: Operand, where: Any = True) -> jax.Array:
    """`|got - expected| / |expected|` where `where` is true, and 0 if they are the same."""
    got, expected = (jnp.where(where, decode(x), 0) for x in (got, expected))
    apart = jnp.linalg.norm((got - expected).ravel())
    return jnp.where(apart == 0, 0, apart / jnp.linalg.norm(expected.ravel()))


def code_range(fmt: Format) -> tuple[float, float]:
    limits = jnp.finfo(fmt.dtype) if fmt.dtype == checks.FP8 else jnp.iinfo(fmt.dtype)
    return float(limits.min), float(limits.max)


def _with_infinity(x: jax.Array) -> jax.Array:
    """In the place of all that is not finite. On a CPU, XLA's maximum can lose a NaN."""
    return jnp.where(jnp.isfinite(x), x, jnp.inf)


def _measured(x: jax.Array, fmt: Format) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The codes before they are rounded, the scale and the offset."""
    width = x.shape[-1]
    size = group_length(width, fmt.group_size)
    if width % size:  # Repeating the last value fills a short group and leaves its range alone.
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -width % size)], mode="edge")
    groups = x.reshape(*group_shape(x.shape, size), size)
    lowest, highest = code_range(fmt)

    offset = None
    if fmt.symmetric:
        high = _with_infinity(jnp.abs(groups)).max(axis=-1)
        flat = high == 0
        scale = high / (highest + fmt.full_range)
    else:
        groups = _with_infinity(groups)
        low, high = groups.min(axis=-1), groups.max(axis=-1)
        flat = low == high
        # Halving first is exact, and keeps a range above the largest float32 finite.
        scale = (high / 2 - low / 2) / ((highest - lowest + fmt.full_range) / 2)
    # The floor keeps 1 / scale finite.
    scale = jnp.where(flat, 1.0, jnp.maximum(scale, jnp.finfo(jnp.float32).tiny))
    scale = jnp.where(high < jnp.inf, scale, jnp.nan)
    if not fmt.symmetric:
        middle = high / 2 + low / 2 if fmt.full_range else low - lowest * scale
        offset = jnp.where(flat, low, middle)
        groups -= offset[..., None]
    return (groups * (1 / scale)[..., None]).reshape(x.shape)[..., :width], scale, offset


def encode(x: jax.Array, fmt: Format) -> QArray:
    """Quantizes float32 values. A static scale in `fmt` is a float32 array that fits them."""
    if fmt.premultiply is not None:
        x = x * fmt.premultiply.astype(jnp.float32)
    if fmt.scale is None:
        codes, scale, offset = _measured(x, fmt)
    else:
        scale, offset = jnp.expand_dims(fmt.scale, range(x.ndim - fmt.scale.ndim)), None
        codes = x * spread(1 / scale, fmt.group_size, x.shape[-1])

    codes = jnp.clip(codes, *code_range(fmt))
    if fmt.dtype == checks.FP8:
        # On a GPU, XLA would drop a cast to float8 that is followed by a cast back.
        codes = jax.lax.optimization_barrier(codes.astype(fmt.dtype))
    else:
        codes = jnp.where(jnp.isnan(codes), 0, jnp.round(codes)).astype(fmt.dtype)
    return assemble(codes, scale, offset, fmt.group_size)
