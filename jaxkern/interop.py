"""Data in the layouts of DeepSpeed's quantizer and of TensorRT's interleaved norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.qarray import QArray, group_length, has_one_scale

__all__ = ["deinterleave", "from_deepspeed", "interleave", "to_deepspeed"]

SLAB = 32  # kSlab in ffi/common/row/team.cuh


def to_deepspeed(q: QArray) -> tuple[jax.Array, jax.Array]:
    """The codes and parameters that DeepSpeed's dequantizer reads.

    Its own quantizer's grid is `Format(..., full_range=True)`, but it can read any.

    Args:
        q: int8 or int4, in groups that divide its rows.

    Returns:
        int8 `[groups, bytes]`, with the first of two 4-bit codes in the high half of a byte, and
        float32 `[groups, 1 or 2]`: each group's scale, and its offset if it has one.

    >>> codes, params = jk.interop.to_deepspeed(jk.quantize(jnp.ones((4, 64)), jnp.int4))
    >>> codes.shape, params.shape
    ((4, 32), (4, 1))
    """
    if not isinstance(q, QArray):
        raise TypeError(f"q must be a QArray, got {type(q).__name__}")
    checks.dtype("q", q.dtype, (checks.INT8, checks.INT4))
    q, width = q.broadcast(), q.shape[-1]
    size = group_length(width, q.group_size)
    if width % size:
        raise ValueError(f"q must have groups that divide its width of {width}, got {size}")
    codes = q.qvalue.astype(jnp.int8).reshape(-1, size)
    if q.dtype == checks.INT4:
        if size % 2:
            raise ValueError(f"q must have int4 groups of an even size, got {size}")
        codes = codes[:, ::2] << 4 | codes[:, 1::2] & 0xF
    terms = [term.reshape(-1) for term in (q.scale, q.offset) if term is not None]
    return codes, jnp.stack(terms, axis=1)


def from_deepspeed(codes: ArrayLike, params: ArrayLike, *, bits: int) -> QArray:
    """A `[groups, group_size]` QArray of what DeepSpeed's quantizer returned.

    `QArray.reshape` gives it the original shape.

    Args:
        codes: int8 or uint8 `[groups, bytes]`, or any shape with the groups' bytes in order.
        params: `[groups, 1]` scales, or `[groups, 2]` scales and offsets.
        bits: 8 or 4.

    >>> q = jk.interop.from_deepspeed(jnp.int8([[0x1E]]), jnp.array([[0.5]]), bits=4)
    >>> jk.dequantize(q).tolist()
    [[0.5, -1.0]]
    """
    if checks.whole("bits", bits) not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits}")
    codes, params = checks.array("codes", codes), checks.floats("params", params)
    checks.dtype("codes", codes.dtype, (checks.INT8, jnp.dtype(jnp.uint8)))
    if params.ndim != 2 or params.shape[1] not in (1, 2):
        raise ValueError(f"params must be [groups, 1 or 2], got {params.shape}")
    groups = params.shape[0]
    if codes.ndim != 2 or codes.shape[0] != groups:
        if groups == 0 or codes.size % groups:
            raise ValueError(f"codes must be [{groups}, bytes] to match params, got {codes.shape}")
        codes = codes.reshape(groups, -1)
    codes = codes.view(jnp.int8)
    if bits == 4:
        halves = jnp.stack([codes >> 4, codes << 4 >> 4], axis=-1)
        codes = halves.reshape(groups, 2 * codes.shape[1]).astype(jnp.int4)
    return QArray(codes, params[:, :1], params[:, 1:] if params.shape[1] == 2 else None)


def _rearranged(x: Any, rearrange: Callable[[jax.Array], jax.Array]) -> Any:
    if not isinstance(x, QArray):
        return rearrange(checks.array("x", x))
    if not has_one_scale(x):
        raise ValueError(f"x must have one static scale and no offset, got {x}")
    return QArray(rearrange(x.qvalue), x.scale.reshape(()))


def interleave(x: ArrayLike | QArray) -> Any:
    """From `[..., tokens, width]` to TensorRT's `[..., width / 32, tokens, 32]`.

    A QArray must have one static scale.

    >>> jk.interop.interleave(jnp.ones((5, 64))).shape
    (2, 5, 32)
    """

    def rearrange(values: jax.Array) -> jax.Array:
        if values.ndim < 2 or values.shape[-1] % SLAB:
            raise ValueError(f"x must be [tokens, a multiple of 32], got {values.shape}")
        return values.reshape(*values.shape[:-1], values.shape[-1] // SLAB, SLAB).swapaxes(-2, -3)

    return _rearranged(x, rearrange)


def deinterleave(x: ArrayLike | QArray) -> Any:
    """From TensorRT's `[..., width / 32, tokens, 32]` to `[..., tokens, width]`.

    >>> jk.interop.deinterleave(jnp.ones((2, 5, 32))).shape
    (5, 64)
    """

    def rearrange(values: jax.Array) -> jax.Array:
        if values.ndim < 3 or values.shape[-1] != SLAB:
            raise ValueError(f"x must be [width / 32, tokens, 32], got {values.shape}")
        *batch, slabs, tokens, _ = values.shape
        return values.swapaxes(-2, -3).reshape(*batch, tokens, slabs * SLAB)

    return _rearranged(x, rearrange)
