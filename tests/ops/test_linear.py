import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.ops import tiling
from tests import oracles
from tests.oracles import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    KINDS,
    assert_rounded,
    exact,
    format_of,
    normal,
    stored,
)

INPUTS = ["bf16", "f16", "int8", "fp8"]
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


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 16, 8), ((2, 65), 400, 200), (0, 64, 64), (1000, 768, 1152), (9001, 272, 1000)],
)
def test_shapes(run, kind, rows, depth, columns):
    x, weight, bias = operands(kind, rows, depth, columns)
    out = run(jk.linear, x, weight, bias)
    assert out.dtype == (F32 if isinstance(x, jk.QArray) else x.dtype)
    assert_rounded(out, oracles.linear(x, weight, bias), SLACK)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("tile", list(tiling.RATES))
@pytest.mark.parametrize("kind", [*INPUTS, "fp8-fast"])
def test_every_tiling(gpu, monkeypatch, kind, tile, cluster):
    """With several tiles for each block, ragged edges, an odd depth in stages and skipped tiles."""
    fast, kind = kind.endswith("fast"), kind.removesuffix("-fast")
    if kind == "fp8" and not fast and tile[1] > 128:
        tile = (128, 128)
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Tiling(*tile, cluster))
    x, weight, bias = operands(kind, (3, 4100), 304, 1040)
    lengths = np.array([4100, 300, 3000])
    real = np.arange(4100) < lengths[:, None]
    jax.clear_caches()
    out = jk.linear(x, weight, bias, fast_accumulation=fast, lengths=lengths)
    jax.clear_caches()
    assert_rounded(np.asarray(out)[real], oracles.linear(x, weight, bias)[real], SLACK)


@pytest.mark.parametrize("out_kind", KINDS)
@pytest.mark.parametrize("activation", list(oracles.ACTIVATIONS))
def test_output_stage(run, activation, out_kind):
    x, weight, bias = operands("int8-static", 150, 128, 208, weight_kind="int8")
    out = run(jk.linear, x, weight, bias, activation=activation, out_format=format_of(out_kind))
    expected = oracles.linear(x, weight, bias, activation)
    # The kernel measures a scale from results that have passed through bfloat16.
    through = 2**-8 * np.abs(expected) if out_kind in ("int8", "fp8") else 0
    assert_rounded(out, expected, 1e-5 + through)


@pytest.mark.parametrize("activation", list(oracles.ACTIVATIONS)[1:])
def test_activations_over_their_whole_range(run, activation):
    bias = np.concatenate([np.linspace(-12, 12, 2041), [-1e30, 1e30, -1e4, 1e4, -90, 90, np.nan]])
    zeros, bias = np.zeros((2048, 8), BF16), bias.astype(F32)
    out = run(jk.linear, zeros[:1], zeros, bias, activation=activation, out_format=F32)[0]
    expected = oracles.ACTIVATIONS[activation](exact(bias[:-1]))
    assert_rounded(out[:-1], expected, 1e-6 * np.maximum(1, expected))
    assert np.isnan(out[-1])


@pytest.mark.parametrize("bias_kind", [None, "bf16", "f16"])
def test_bias_dtypes(run, bias_kind):
    x, weight, bias = operands("int8", 5, 64, 72, weight_kind="int8-static")
    bias = bias_kind and stored(exact(bias), bias_kind)
    out = run(jk.linear, x, weight, bias)
    assert out.dtype == (F16 if bias_kind == "f16" else BF16)
    assert_rounded(out, oracles.linear(x, weight, bias))


def test_int8_accumulates_exactly(run):
    codes = np.random.default_rng(0).integers(100, 128, (2, 16, 8192)).astype(np.int8)
    out = run(jk.linear, jk.QArray(codes[0], 1), jk.QArray(codes[1], 1), out_format=F32)
    assert_array_equal(out, (exact(codes[0]) @ exact(codes[1]).T).astype(F32))


def test_float8_keeps_long_sums(run):
    x, weight = (stored(np.abs(normal(name, 32, 16384)), "fp8") for name in "xw")
    out = run(jk.linear, x, weight, out_format=F32)
    assert np.abs(exact(out) / oracles.linear(x, weight) - 1).max() < 0.005


@pytest.mark.parametrize("fast", [False, True])
def test_float8_sums_lose_far_less_than_float8_itself(run, fast):
    floats = normal("x", 64, 3072), normal("weight", 64, 3072)
    x, weight = (stored(values, "fp8") for values in floats)
    out = run(jk.linear, x, weight, out_format=F32, fast_accumulation=fast)
    expected = oracles.linear(x, weight)
    of_float8 = oracles.relative_error(expected, oracles.linear(*floats))
    assert oracles.relative_error(out, expected) < of_float8 / (10 if fast else 50)


def test_nan_stays_in_its_row(run):
    x, weight, _ = operands("bf16", 70, 40, 64)
    out = exact(run(jk.linear, x.at[3, 7].set(np.nan), weight))
    assert_array_equal(np.isnan(out).any(-1), np.arange(70) == 3)


@pytest.mark.parametrize("x_kind", ["f32", "bf16", "f16", "int8", "fp8"])
@pytest.mark.parametrize("weight_kind", ["f32", "bf16", "fp8", "int4"])
def test_any_mix_of_operands_at_an_odd_size(x_kind, weight_kind):
    x, weight, bias = operands(x_kind, 5, 45, 7, weight_kind.replace("int4", "f32"))
    if weight_kind == "int4":
        weight = jk.quantize(weight, jk.Format(jnp.int4, group_size=16, symmetric=False))
    out = jk.linear(x, weight, bias, out_format=F32)
    assert_rounded(out, oracles.linear(x, weight, bias), SLACK)


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("kind", ["f16", "int8"])
def test_linear_skip_layer_norm_does_not_round_the_product(run, kind, post_norm):
    x, weight, bias = operands(kind, (2, 40), 256, 384)
    skip, gamma = stored(normal("skip", 2, 40, 384), "bf16"), stored(normal("gamma", 384), "f32")
    out, residual = run(
        jk.linear_skip_layer_norm,
        x,
        weight,
        skip,
        gamma,
        bias=bias,
        post_norm=post_norm,
        out_format=jk.Format(FP8, scale=0.1),
    )
    total = oracles.linear(x, weight, bias) + exact(skip)
    normed = oracles.layer_norm(total, gamma)
    assert residual.dtype == BF16
    assert_rounded(out, normed, 1e-4)
    assert_rounded(residual, normed if post_norm else total, 1e-4)


def test_a_quantized_weight_passes_the_gradient_to_x():
    x, weight = stored(normal("x", 3, 32), "f32"), jk.quantize(normal("w", 8, 32), INT8)
    gradient = jax.grad(lambda x: jk.linear(x, weight).sum())(x)
    assert_rounded(gradient, np.tile(exact(weight).sum(0), (3, 1)))
