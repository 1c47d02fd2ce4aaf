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


def _dense_and_gelu(*args: jax.Array) -> jax.Array:
    return jax.nn.gelu(dense(*args), approximate=False)


def linear(kind: str, rows: int, depth: int, columns: int, note: str = "", **options: Any) -> Case:
    op = partial(jk.linear, **{"fast_accumulation": True} | options)
    ours, floats = operands(kind, (rows,), depth, columns)
    baseline = _dense_and_gelu if "activation" in options else dense
    return Case(f"{rows}x{depth}->{columns}{note}", op, ours, baseline, floats, variant=kind)


def with_norm(kind: str, rows: int, depth: int, columns: int) -> Case:
    """jaxkern writes both a bfloat16 residual and the next matmul's input."""

    def op(x: Any, weight: Any, bias: Any, skip: Any, gamma: Any, **options: Any) -> Any:
        return jk.linear_skip_layer_norm(x, weight, skip, gamma, bias=bias, **options)

    ours, floats = operands(kind, (rows,), depth, columns)
    rest = normal(3, rows, columns), normal(4, columns)
    out_format = _FORMATS[kind][0] if kind in _FORMATS else None
    fused = partial(op, post_norm=True, out_format=out_format, fast_accumulation=True)
    name = f"{rows}x{depth}->{columns}, residual and norm"
    return Case(name, fused, ours + rest, _dense_and_norm, floats + rest, variant=kind)


def _dense_and_norm(x: Any, weight: Any, bias: Any, skip: Any, gamma: Any) -> jax.Array:
    return plain.layer_norm(dense(x, weight, bias) + skip, jk.Norm(gamma), 1e-5)


def _padded() -> Case:
    def op(x: Any, weight: Any, bias: Any, lengths: Any, **options: Any) -> Any:
        return jk.linear(x, weight, bias, lengths=lengths, fast_accumulation=True, **options)

    ours, floats = operands("float8", (64, 512), 768, 2304)
    lengths = jax.random.randint(jax.random.key(5), (64,), 128, 513)
    real = jnp.arange(512) < lengths[:, None]
    name = "64x512x768->2304, lengths in [128, 512]"
    return Case(name, partial(op), (*ours, lengths), dense, floats, compared=real, variant="float8")


def cases() -> Iterator[Case]:
    for kind in ("float8", "int8", "bfloat16"):
        yield linear(kind, 32768, 768, 2304)
    yield linear("float8", 32768, 768, 2304, ", promoted sums", fast_accumulation=False)
    gelu: dict[str, Any] = {"note": ", erf GELU", "activation": "gelu_erf"}
    yield linear("float8", 32768, 768, 3072, out_format=STATIC_FP8, **gelu)
    yield linear("bfloat16", 32768, 768, 3072, **gelu)
    for kind in ("float8", "int8", "bfloat16"):
        yield with_norm(kind, 32768, 768, 768)
        yield with_norm(kind, 32768, 3072, 768)
    yield with_norm("float8", 24576, 4096, 1024)
    yield _padded()
    for shape in (
        (8192, 8192, 8192),
        (1000, 1024, 4096),
        (128, 768, 2304),
        (1, 4096, 4096),
        (2000, 768, 50257),
        (5000, 1001, 1001),
    ):
        yield linear("float8", *shape)
        yield linear("bfloat16", *shape)
