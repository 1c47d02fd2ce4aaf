from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import obvious
from benchmarks.harness import Case, normal

_STEP = 0.05


def _plain(x: jax.Array, skip: jax.Array, gamma: jax.Array, beta: jax.Array) -> Any:
    total = x.astype(jnp.float32) + skip
    out = jax.nn.standardize(total) * gamma + beta
    return obvious.quantize(out, jk.Format(jnp.int8)), total.astype(x.dtype)


def _plain_int8(x: jk.QArray, skip: jk.QArray, gamma: jax.Array, beta: jax.Array) -> Any:
    total = x.qvalue * x.scale + skip.qvalue * skip.scale
    results = jax.nn.standardize(total) * gamma + beta, total
    return [jnp.round(each / _STEP).clip(-128, 127).astype(jnp.int8) for each in results]


def _operands(rows: int, width: int) -> tuple[jax.Array, ...]:
    return normal(0, rows, width), normal(1, rows, width), normal(2, width), normal(3, width)


def _all_int8(rows: int, width: int, interleaved: bool) -> Case:
    """The baseline is row-major either way."""
    fmt = jk.Format(jnp.int8, scale=_STEP)
    x, skip, *vectors = _operands(rows, width)
    codes = [jk.quantize(each, fmt) for each in (x, skip)]
    ours = map(jk.interop.interleave, codes) if interleaved else codes
    op = partial(jk.skip_layer_norm, out_format=fmt, residual_format=fmt, interleaved=interleaved)
    name = f"skip-norm {rows}x{width}, all int8{', interleaved' if interleaved else ''}"
    return Case(name, op, (*ours, *vectors), _plain_int8, (*codes, *vectors))


def cases() -> Iterator[Case]:
    for rows, width in ((65536, 768), (16384, 4096), (128, 768), (30001, 1280)):
        yield _all_int8(rows, width, interleaved=False)
        yield _all_int8(rows, width, interleaved=True)
    op = partial(jk.skip_layer_norm, out_format=jnp.int8)
    rival = partial(obvious.skip_layer_norm, rms=False, out_format=jk.Format(jnp.int8))
    for rows, width in (
        (65536, 768),
        (16384, 4096),
        (100000, 384),
        (5000, 1001),
        (2000, 5001),
        (500, 50257),
        (128, 768),
    ):
        name = f"skip-norm {rows}x{width}, bfloat16 and int8 out"
        yield Case(name, op, _operands(rows, width), _plain, rival=rival)
