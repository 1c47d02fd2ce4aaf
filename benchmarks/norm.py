from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal
from benchmarks.quantize import per_token_int8


def _plain(x: jax.Array, skip: jax.Array, gamma: jax.Array, beta: jax.Array) -> Any:
    total = x.astype(jnp.float32) + skip
    return per_token_int8(jax.nn.standardize(total) * gamma + beta), total.astype(x.dtype)


def cases() -> Iterator[Case]:
    for rows, width in ((65536, 768), (16384, 4096), (100000, 384), (5000, 1001), (128, 768)):
        args = normal(0, rows, width), normal(1, rows, width), normal(2, width), normal(3, width)
        op = partial(jk.skip_layer_norm, out_format=jnp.int8)
        yield Case(f"skip-norm {rows}x{width}, bfloat16 and int8 out", op, args, _plain)
