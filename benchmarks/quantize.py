from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal


def per_token_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


def _groups(x: jax.Array, group_size: int | None) -> jax.Array:
    return x.astype(jnp.float32).reshape(len(x), -1, group_size or x.shape[-1])


def _plain(x: jax.Array, fmt: jk.Format) -> Any:
    groups, largest = _groups(x, fmt.group_size), jnp.iinfo(fmt.dtype).max
    if fmt.symmetric:
        scale, offset = jnp.abs(groups).max(axis=-1, keepdims=True) / largest, 0
    else:
        low = groups.min(axis=-1, keepdims=True)
        scale = (groups.max(axis=-1, keepdims=True) - low) / (2 * largest + 1)
        offset = low + (largest + 1) * scale
    return jnp.round((groups - offset) / scale).reshape(x.shape).astype(fmt.dtype), scale, offset


def restored(q: jk.QArray) -> jax.Array:
    values = _groups(q.qvalue, q.group_size) * q.scale[..., None]
    values = values if q.offset is None else values + q.offset[..., None]
    return values.reshape(q.shape).astype(jnp.bfloat16)


def cases() -> Iterator[Case]:
    int8, int4 = partial(jk.Format, jnp.int8), partial(jk.Format, jnp.int4)
    for rows, width, fmt in (
        (16384, 4096, int8()),
        (16384, 4096, int8(group_size=128)),
        (16384, 4096, int4(group_size=32, symmetric=False)),
        (8192, 4800, int8(group_size=96)),
        (8192, 3000, int4(group_size=100)),
        (8192, 4095, int8(group_size=3)),
        (5000, 1001, int8()),
        (500, 50257, int8()),
        (128, 768, int8()),
    ):
        name = f"{rows}x{width}, {'' if fmt.symmetric else 'asymmetric '}{fmt.dtype}"
        name += f", groups of {fmt.group_size}" if fmt.group_size else ""
        x = normal(0, rows, width)
        yield Case(
            f"quantize {name}", partial(jk.quantize, fmt=fmt), (x,), partial(_plain, fmt=fmt)
        )
        op = partial(jk.dequantize, dtype=jnp.bfloat16)
        yield Case(f"dequantize {name}", op, (jk.quantize(x, fmt),), restored)

    def round_trip(x: jax.Array) -> jax.Array:
        codes, scale, _ = _plain(x, fmt)
        return restored(jk.QArray(codes, scale[..., 0], group_size=128))

    fmt = int8(group_size=128)
    name = "fake_quantize 16384x4096, int8, groups of 128"
    yield Case(name, partial(jk.fake_quantize, fmt=fmt), (normal(0, 16384, 4096),), round_trip)
