"""Each op as someone would write it in `jnp`, for the same inputs and the same results."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern.demo import plain
from jaxkern.ops.activation import ACTIVATIONS


def _groups(x: jax.Array, group_size: int | None) -> jax.Array:
    size = min(group_size or x.shape[-1], x.shape[-1])
    filled = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)], mode="edge")
    return filled.astype(jnp.float32).reshape(*x.shape[:-1], -1, size)


def _rows(groups: jax.Array, width: int) -> jax.Array:
    return groups.reshape(*groups.shape[:-2], -1)[..., :width]


def quantize(x: jax.Array, fmt: jk.Format) -> jk.QArray:
    is_integer = jnp.issubdtype(fmt.dtype, jnp.integer)
    largest = int((jnp.iinfo if is_integer else jnp.finfo)(fmt.dtype).max)
    groups, offset = _groups(x, fmt.group_size), None
    if fmt.scale is not None:
        scale = jnp.full(1, fmt.scale)
    elif fmt.symmetric:
        scale = jnp.abs(groups).max(axis=-1) / largest
    else:
        low = groups.min(axis=-1)
        scale = (groups.max(axis=-1) - low) / (2 * largest + 1)
        offset = low + (largest + 1) * scale
        groups -= offset[..., None]
    codes = groups / scale[..., None]
    codes = codes if fmt.scale is None else codes.clip(-largest - is_integer, largest)
    codes = _rows(jnp.round(codes) if is_integer else codes, x.shape[-1])
    return jk.QArray(codes.astype(fmt.dtype), scale, offset, fmt.group_size)


def dequantize(q: Any, dtype: Any = jnp.bfloat16) -> jax.Array:
    """It also takes floats."""
    if not isinstance(q, jk.QArray):
        return q.astype(dtype)
    values = _groups(q.qvalue, q.group_size) * q.scale[..., None]
    values = values if q.offset is None else values + q.offset[..., None]
    return _rows(values, q.shape[-1]).astype(dtype)


def fake_quantize(x: jax.Array, fmt: jk.Format) -> jax.Array:
    q = quantize(x, fmt)
    # XLA would drop a cast to float8 that is followed by a cast back.
    is_integer = jnp.issubdtype(fmt.dtype, jnp.integer)
    return dequantize(q if is_integer else jax.lax.optimization_barrier(q), x.dtype)


def rounded(x: jax.Array, fmt: Any) -> Any:
    return quantize(x, fmt) if isinstance(fmt, jk.Format) else x.astype(fmt)


def layer_norm(x: Any, gamma: jax.Array, beta: jax.Array, rms: bool, out_format: Any) -> Any:
    x = dequantize(x, jnp.float32)
    x = x if rms else x - x.mean(axis=-1, keepdims=True)
    normed = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-5)
    return rounded(normed * gamma + beta, out_format)


def skip_layer_norm(x: Any, skip: jax.Array, *vectors: jax.Array, **options: Any) -> Any:
    total = dequantize(x, jnp.float32) + skip
    return layer_norm(total, *vectors, **options), total.astype(skip.dtype)


def embedding_lookup(table: Any, ids: jax.Array, dtype: Any = jnp.bfloat16) -> jax.Array:
    return dequantize(jax.tree.map(lambda x: x[ids] if len(x) > 1 else x[0 * ids], table), dtype)


def product(x: Any, weight: Any, bias: jax.Array) -> jax.Array:
    """In the dtype of the bias."""
    return dequantize(x, bias.dtype) @ dequantize(weight, bias.dtype).T + bias


def product_of_codes(x: jk.QArray, weight: jk.QArray, bias: jax.Array) -> jax.Array:
    """On the 8-bit tensor cores."""
    sums = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    total = jnp.einsum("...k,nk->...n", x.qvalue, weight.qvalue, preferred_element_type=sums)
    return (total * x.scale * weight.scale[:, 0] + bias).astype(bias.dtype)


def activated(x: jax.Array, activation: str | None, out_format: Any) -> Any:
    return rounded(ACTIVATIONS[activation](x) if activation else x, out_format)


def attention(fast: bool, q: Any, k: Any, v: Any, bias: Any = None, **options: Any) -> jax.Array:
    """`fast` asks for cuDNN where there is one. A boolean `bias` is a mask."""
    if bias is not None:  # cuDNN does not broadcast along the queries.
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], q.shape[1], k.shape[1]))
        options["mask" if bias.dtype == bool else "bias"] = bias
    implementation = plain.attention_implementation(q.shape[-1]) if fast else "xla"
    return jax.nn.dot_product_attention(q, k, v, **options, implementation=implementation)


def sample_tokens(key: jax.Array, shape: tuple[int], num_tokens: int, keep: int) -> jax.Array:
    return jnp.sort(jax.lax.top_k(jax.random.uniform(key, (*shape, num_tokens)), keep)[1])


def gather_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(lambda x, indices: x[indices])(x, indices)


def scatter_tokens(x: jax.Array, part: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(lambda x, part, i: x.at[i].set(part, unique_indices=True))(x, part, indices)


def pack_tokens(real: jax.Array) -> tuple[jax.Array, ...]:
    """Each token's row, each row's token, and the sequences' first rows."""
    lengths = real.sum(axis=-1)
    places = jnp.where(real, jnp.cumsum(real.ravel()).reshape(real.shape) - 1, -1)
    tokens = jnp.nonzero(real.ravel(), size=real.size, fill_value=-1)[0]
    return places, tokens, jnp.cumsum(lengths) - lengths
