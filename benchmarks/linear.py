"""The baseline is always bfloat16, which in XLA is faster than 8 bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal
from jaxkern.demo import plain

FP8 = jnp.float8_e4m3fn
STATIC_FP8 = jk.Format(FP8, scale=0.05)
_FORMATS = {"float8": (STATIC_FP8, FP8), "int8": (jnp.int8, jnp.int8)}


def operands(kind: str, rows: tuple[int, ...], depth: int, columns: int) -> tuple[Any, Any]:
    """`(x, weight, bias)` in that kind, and in bfloat16."""
    x, weight = normal(0, *rows, depth), normal(1, columns, depth, deviation=depth**-0.5)
    floats = x, weight, normal(2, columns)
    if kind == "bfloat16":
        return floats, floats
    return (*map(jk.quantize, (x, weight), _FORMATS[kind]), floats[2]), floats


def dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return plain.dense(x, jk.Dense(weight, bias))


def _linear(kind: str, rows: int, depth: int, columns: int, note: str = "", **options: Any) -> Case:
    def baseline(*args: jax.Array) -> jax.Array:
        out = dense(*args)
        return jax.nn.gelu(out, approximate=False) if "activation" in options else out

    op = partial(jk.linear, **{"fast_accumulation": True} | options)
    ours, floats = operands(kind, (rows,), depth, columns)
    return Case(f"{kind} {rows}x{depth}->{columns}{note}", op, ours, baseline, floats)


def _with_norm(depth: int) -> Case:
    def op(x: Any, weight: Any, bias: Any, skip: Any, gamma: Any, **options: Any) -> Any:
        return jk.linear_skip_layer_norm(x, weight, skip, gamma, bias=bias, **options)

    def baseline(x: Any, weight: Any, bias: Any, skip: Any, gamma: Any) -> jax.Array:
        return plain.layer_norm(dense(x, weight, bias) + skip, jk.Norm(gamma), 1e-5)

    ours, floats = operands("float8", (32768,), depth, 768)
    rest = normal(3, 32768, 768), normal(4, 768)
    fused = partial(op, post_norm=True, out_format=STATIC_FP8, fast_accumulation=True)
    name = f"float8 32768x{depth}->768, residual and norm"
    return Case(name, fused, ours + rest, baseline, floats + rest)


def cases() -> Iterator[Case]:
    for kind in ("float8", "int8", "bfloat16"):
        yield _linear(kind, 32768, 768, 2304)
    yield _linear("float8", 32768, 768, 2304, ", promoted sums", fast_accumulation=False)
    gelu: dict[str, Any] = {"note": ", erf GELU", "activation": "gelu_erf"}
    yield _linear("float8", 32768, 768, 3072, out_format=STATIC_FP8, **gelu)
    yield _linear("bfloat16", 32768, 768, 3072, **gelu)
    yield _with_norm(768)
    yield _with_norm(3072)
    for shape in (
        (8192, 8192, 8192),
        (100000, 384, 384),
        (1000, 1024, 4096),
        (128, 768, 2304),
        (1, 4096, 4096),
    ):
        yield _linear("float8", *shape)
        yield _linear("bfloat16", *shape)
