from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import linear
from benchmarks.harness import Case, normal
from jaxkern.demo import plain


def _cudnn(q: Any, k: Any, v: Any, bias: Any = None, **options: Any) -> jax.Array:
    if bias is not None:  # cuDNN does not broadcast along the queries.
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], q.shape[1], k.shape[1]))
    implementation = plain.attention_implementation(q.shape[-1])
    return jax.nn.dot_product_attention(q, k, v, bias, **options, implementation=implementation)


def _case(shape: tuple[int, ...], note: str = "", *bias: jax.Array, **options: Any) -> Case:
    args = (*(normal(seed, *shape) for seed in range(3)), *bias)
    name = f"attention {'x'.join(map(str, shape))}{note}"
    return Case(
        name, partial(jk.dot_product_attention, **options), args, partial(_cudnn, **options)
    )


def _float32(shape: tuple[int, ...], precision: str) -> Case:
    """cuDNN does not take float32, so the baseline is XLA."""

    def at_precision(f: Any, *args: jax.Array, **options: Any) -> jax.Array:
        with jax.default_matmul_precision(precision):
            return f(*args, **options)

    args = tuple(jax.random.normal(jax.random.key(seed), shape) for seed in range(3))
    name = f"attention {'x'.join(map(str, shape))}, {precision}"
    ours, plain = (partial(at_precision, m.dot_product_attention) for m in (jk, jax.nn))
    return Case(name, ours, args, plain)


def _multihead() -> Case:
    def baseline(x: jax.Array, weight: jax.Array, bias: jax.Array, bias_qk: jax.Array) -> jax.Array:
        qkv = linear.dense(x, weight, bias).reshape(256, 128, 3, 12, 64)
        return _cudnn(*jnp.unstack(qkv, axis=2), bias_qk)

    ours, floats = linear.operands("float8", (256, 128), 768, 2304)
    bias_qk = normal(3, 256, 1, 1, 128)
    op = partial(
        jk.multihead_attention, num_heads=12, out_format=linear.STATIC_FP8, fast_accumulation=True
    )
    name = "multihead 256x128x768, key bias, float8"
    return Case(name, op, (*ours, bias_qk), baseline, (*floats, bias_qk))


def cases() -> Iterator[Case]:
    short, long = (256, 128, 12, 64), (64, 512, 12, 64)
    lengths = jax.random.randint(jax.random.key(4), (64,), 128, 513)
    yield _case(short)
    yield _case(short, ", bias [B,1,1,S]", normal(3, 256, 1, 1, 128))
    yield _case(long)
    yield _case(long, ", bias [B,1,1,S]", normal(3, 64, 1, 1, 512))
    yield _case(long, ", bias [1,1,S,S]", normal(3, 1, 1, 512, 512))
    yield _case(long, ", lengths", query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    yield _case((4, 4096, 16, 128), ", causal", is_causal=True)
    yield _case((1024, 40, 12, 32))
    yield _case((1, 128, 12, 64))
    for shape in (long, short, (10, 1001, 7, 80)):
        yield _float32(shape, "tensorfloat32")
    yield _float32(long, "float32")
    yield _multihead()
