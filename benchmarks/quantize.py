from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal


def per_token_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


def restored(q: jk.QArray) -> jax.Array:
    return (q.qvalue.astype(jnp.float32) * q.scale).astype(jnp.bfloat16)


def cases() -> Iterator[Case]:
    for rows, width in ((16384, 4096), (32768, 768), (5000, 1001), (128, 768)):
        x = normal(0, rows, width)
        yield Case(
            f"quantize {rows}x{width}, int8",
            partial(jk.quantize, fmt=jnp.int8),
            (x,),
            per_token_int8,
        )
        q = jk.quantize(x, jnp.int8)
        yield Case(
            f"dequantize {rows}x{width}, int8",
            partial(jk.dequantize, dtype=jnp.bfloat16),
            (q,),
            restored,
        )
