from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import linear, obvious
from benchmarks.harness import Case, normal, shape_name
from jaxkern.checks import Shape


def with_bias_or_mask(q: Any, k: Any, v: Any, bias: Any = None, **options: Any) -> jax.Array:
    if bias is not None:
        options["mask" if bias.dtype == bool else "bias"] = bias
    return jk.dot_product_attention(q, k, v, **options)


def attention(
    shape: Shape, note: str = "", *bias: jax.Array, keys: Shape | None = None, **options: Any
) -> Case:
    """A boolean `bias` is a mask, and `keys` is the shape of K and V."""
    args = (normal(0, *shape), *(normal(seed, *keys or shape) for seed in (1, 2)), *bias)
    name = f"{shape_name(*shape)}{note}"
    xla, cudnn = (partial(obvious.attention, fast, **options) for fast in (False, True))
    return Case(name, partial(with_bias_or_mask, **options), args, xla, rival=cudnn)


def _packed() -> Case:
    """The baseline has the same sequences padded to 128 tokens, with their lengths."""
    lengths = np.random.default_rng(0).integers(32, 129, 100, dtype=np.int32)
    ids = np.repeat(np.arange(100, dtype=np.int32), lengths)[None]
    packed, padded = (
        tuple(normal(seed, *tokens, 12, 64) for seed in range(3))
        for tokens in (ids.shape, (100, 128))
    )

    def ours(q: Any, k: Any, v: Any, ids: jax.Array, **options: Any) -> jax.Array:
        return jk.dot_product_attention(q, k, v, segment_ids=ids, **options)

    baseline = partial(
        obvious.attention, True, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    name = f"1x{ids.size}x12x64, 100 segments"
    return Case(name, partial(ours), (*packed, jnp.asarray(ids)), baseline, padded)


def _float32(shape: Shape, precision: str) -> Case:
    """cuDNN does not take float32, so the baseline is XLA."""

    def at_precision(f: Any, *args: jax.Array, **options: Any) -> jax.Array:
        with jax.default_matmul_precision(precision):
            return f(*args, **options)

    args = tuple(jax.random.normal(jax.random.key(seed), shape) for seed in range(3))
    name = f"{shape_name(*shape)}, {precision}"
    ours, plain = (partial(at_precision, m.dot_product_attention) for m in (jk, jax.nn))
    return Case(name, ours, args, plain)


def multihead(kind: str, batch: int, length: int, heads: int, head_dim: int) -> Case:
    def baseline(x: jax.Array, weight: jax.Array, bias: jax.Array, bias_qk: jax.Array) -> jax.Array:
        """Three matmuls, because cuDNN would need copies of the slices of one."""
        thirds = zip(jnp.split(weight, 3), jnp.split(bias, 3), strict=True)
        q, k, v = (linear.dense(x, *third).reshape(batch, length, heads, -1) for third in thirds)
        return obvious.attention(True, q, k, v, bias_qk)

    width = heads * head_dim
    ours, floats = linear.operands(kind, (batch, length), width, 3 * width)
    bias_qk = normal(3, batch, 1, 1, length)
    out = linear.STATIC_FP8 if kind == "float8" else None
    op = partial(jk.multihead_attention, num_heads=heads, out_format=out, fast_accumulation=True)
    name = f"multihead {batch}x{length}x{heads}x{head_dim}, bias [B,1,1,S], {kind}"
    return Case(name, op, (*ours, bias_qk), baseline, (*floats, bias_qk))


def cases() -> Iterator[Case]:
    short, long = (256, 128, 12, 64), (64, 512, 12, 64)
    lengths = jax.random.randint(jax.random.key(4), (64,), 128, 513)
    yield attention(short)
    yield attention(short, ", bias [B,1,1,S]", normal(3, 256, 1, 1, 128))
    yield attention(long)
    yield attention(long, ", bias [B,1,1,S]", normal(3, 64, 1, 1, 512))
    yield attention(long, ", bias [1,1,S,S]", normal(3, 1, 1, 512, 512))
    yield attention(long, ", lengths", query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    yield attention(
        long, ", mask [B,1,1,S] of those lengths", jnp.arange(512) < lengths.reshape(64, 1, 1, 1)
    )
    yield attention(long, ", mask [B,1,S,S]", normal(3, 64, 1, 512, 512) > 0)
    yield attention((4, 4096, 16, 128))
    yield attention((4, 4096, 16, 128), ", causal", is_causal=True)
    yield _packed()
    for shape in (long, short, (10, 1001, 7, 80)):
        yield _float32(shape, "tensorfloat32")
    yield _float32(long, "float32")
    for kind in ("float8", "int8", "bfloat16"):
        yield multihead(kind, *short)
