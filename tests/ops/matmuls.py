"""What the tests of the matmuls share."""

import contextlib

import jax
import numpy as np

import jaxkern as jk
from jaxkern import dispatch
from jaxkern.ops import tiling
from tests.oracles import FP8, normal, stored

INPUTS = ["bf16", "f16", "int8", "fp8"]
ADA = dispatch.Card((8, 9), 132)
SLACK = 2e-5  # For float32 sums with a deviation near 1.


def matrix(name, kind, *shape, deviation=1.0):
    """Float8 codes are small integers, whose sums are exact even in Hopper's short accumulator."""
    if kind != "fp8":
        return stored(normal(name, *shape, deviation=deviation), kind)
    scale = deviation / 2 * np.exp(normal(f"{name} scale", *shape[:-1], 1) / 4)
    return jk.QArray(np.rint(2 * normal(name, *shape)).astype(FP8), scale)


def operands(kind, rows, depth, columns, weight_kind=None):
    x = matrix("x", kind, *np.atleast_1d(rows), depth)
    weight = matrix("weight", weight_kind or kind, columns, depth, deviation=depth**-0.5)
    return x, weight, stored(normal("bias", columns), "f32")


def tilings(times, columns):
    """Each kind of input with each tiling that `times` offers for it, on any card."""
    found = []
    for kind in [*INPUTS, "fp8-fast"]:
        problem = tiling.Problem(100, columns, 128, kind == "fp8")
        found += [(kind, tile) for tile in times(problem, dispatch.HOPPER) | times(problem, ADA)]
    return found


@contextlib.contextmanager
def forced(monkeypatch, chooser, tile, module=tiling):
    with monkeypatch.context() as patch:
        patch.setattr(module, chooser, lambda *_: tile)
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


def before_measuring(expected, out_kind):
    """The kernel measures a scale from results that have passed through bfloat16."""
    return 2**-8 * np.abs(expected) if out_kind in ("int8", "fp8") else 0


def float8_gelu_error(expected):
    """The bound in docs/ops.md. A float8 step is at least 6%."""
    return 0.007 * np.abs(expected) + 2e-5


def output_slack(expected, out_kind, activation):
    is_float8_gelu = out_kind == "fp8-static" and "gelu" in str(activation)
    return (
        SLACK + before_measuring(expected, out_kind) + is_float8_gelu * float8_gelu_error(expected)
    )
