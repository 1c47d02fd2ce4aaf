"""Attention for Flax NNX. It needs no import of Flax."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkern import checks
from jaxkern.ops.attention import dot_product_attention


def _precision_name(precision: Any) -> str | None:
    """What `jax.default_matmul_precision` calls it. Of a pair, the higher counts."""
    if precision is None:
        return jax.default_matmul_precision.value
    presets = jax.lax.DotAlgorithmPreset
    precision = presets.__members__.get(precision, precision)
    if isinstance(precision, presets):
        return None if precision == presets.DEFAULT else precision.name
    each = map(jax.lax.Precision, precision if isinstance(precision, tuple) else [precision])
    return max(each, key=lambda level: level.value).name.lower()


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    **options: Any,
) -> jax.Array:
    """`dot_product_attention`, as the `attention_fn` of `flax.nnx.MultiHeadAttention`.

    Unlike in Flax, a query that sees no key gives zeros. The weights are never in memory, so
    active dropout and `sow_weights` raise an error.

    Args:
        query, key, value: `[..., length, heads, head_dim]`.
        bias, mask: Broadcast to `[..., heads, queries, keys]`. A mask of any dtype hides a key
            where it is 0.
        dtype: For computing and for the result. By default the widest of the inputs'.
        options: Passed on, such as `implementation` and `local_window_size`.

    >>> x = jnp.ones((2, 16, 4, 32))
    >>> jk.flax_attention(x, x, x, mask=jnp.tri(16), dtype=jnp.bfloat16).shape
    (2, 16, 4, 32)
    """
    if dropout_rate > 0 and not deterministic:
        raise ValueError(
            f"dropout_rate must be 0 unless deterministic=True, got {dropout_rate}: jaxkern's "
            "attention has no dropout"
        )
    if module is not None:
        raise ValueError("sow_weights must be False: jaxkern's attention never holds its weights")
    inputs = [checks.floats(*pair) for pair in (("query", query), ("key", key), ("value", value))]
    dtype = jnp.result_type(*inputs) if dtype is None else dtype
    query, key, value = (x.astype(checks.dtype("dtype", dtype, checks.FLOATS)) for x in inputs)
    mask = None if mask is None else checks.array("mask", mask).astype(bool)
    with jax.default_matmul_precision(_precision_name(precision)):
        out = dot_product_attention(query, key, value, bias, mask, is_causal=is_causal, **options)
    return cast(jax.Array, out)
