"""bfloat16 activations and integer weights. The baseline is bfloat16, which in XLA beats int4."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal

_FORMATS = {
    f"int4/{size}": jk.Format(jnp.int4, group_size=size, symmetric=False) for size in (128, 64, 32)
} | {"int8": jk.Format(jnp.int8)}


@functools.cache
def _weight(depth: int, columns: int, kind: str | None = None) -> Any:
    if kind is None:
        return normal(1, columns, depth, deviation=depth**-0.5)
    return jk.quantize(_weight(depth, columns), _FORMATS[kind])


def _matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.T


def _case(kind: str, rows: int, depth: int, columns: int) -> Case:
    x, name = normal(0, rows, depth), f"{rows}x{depth}->{columns}"
    ours, floats = (x, _weight(depth, columns, kind)), (x, _weight(depth, columns))
    return Case(name, functools.partial(jk.linear), ours, _matmul, floats, variant=kind)


def cases() -> Iterator[Case]:
    for rows in (1, 16):
        yield _case("int4/128", rows, 8192, 28672)
    for columns, rows in itertools.product((4096, 14336), (1, 16, 32, 64, 128, 256, 512, 4096)):
        for kind in _FORMATS:
            yield _case(kind, rows, 4096, columns)
    for shape in ((128, 768, 2304), (1000, 3072, 768), (32768, 768, 2304), (3, 5120, 13000)):
        yield _case("int4/128", *shape)
