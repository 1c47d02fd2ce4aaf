import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.ops import tiling
from tests import oracles
from tests.ops.matmuls import (
    INPUTS,
    SLACK,
    before_measuring,
    float8_gelu_error,
    forced,
    matrix,
    operands,
    output_slack,
    tilings,
)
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
    grouped,
    normal,
    stored,
)
from tests.runners import run_on_portable_too  # noqa: F401

GELUS = ["gelu_erf", "gelu_tanh"]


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


@pytest.mark.parametrize("out_kind", ["bf16", "f32", "fp8-static", "int8"])
@pytest.mark.parametrize("kind", ["bf16", "int8", "fp8"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 45, 7), (1300, 1001, 333)])
def test_odd_sizes(run, kind, out_kind, rows, depth, columns):
    x, weight, bias = operands(kind, rows, depth, columns)
    out = run(jk.linear, x, weight, bias, out_format=format_of(out_kind, largest=20))
    expected = oracles.linear(x, weight, bias)
    assert_rounded(out, expected, SLACK + before_measuring(expected, out_kind))


@pytest.mark.parametrize(("kind", "tile"), tilings(tiling.linear_times, columns=1040), ids=str)
def test_every_tiling(hopper, monkeypatch, kind, tile):
    """With several tiles for each block, ragged edges, an odd depth in stages and skipped tiles."""
    fast, kind = kind.endswith("fast"), kind.removesuffix("-fast")
    x, weight, bias = operands(kind, (3, 4100), 304, 1040)
    lengths = np.array([4100, 300, 3000])
    real = np.arange(4100) < lengths[:, None]
    with forced(monkeypatch, "for_linear", tile):
        out = jk.linear(x, weight, bias, fast_accumulation=fast, lengths=lengths)
    assert_rounded(np.asarray(out)[real], oracles.linear(x, weight, bias)[real], SLACK)


@pytest.mark.parametrize("tile", [(64, 64, 1), (128, 192, 2), (128, 128, 1, False)])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_lengths_of_many_matrices(hopper, monkeypatch, tile, share):
    """The kernel numbers the real tiles 32 at a time, and here long runs of them are empty."""
    random = np.random.default_rng(0)
    lengths = np.where(random.random(300) < share, random.integers(1, 250, 300), -1)
    real = np.arange(200) < lengths[:, None]
    x, weight, bias = operands("int8", (300, 200), 32, 208)
    with forced(monkeypatch, "for_linear", tiling.Tiling(*tile)):
        out = jk.linear(x, weight, bias, lengths=lengths)
    assert_rounded(np.asarray(out)[real], oracles.linear(x, weight, bias)[real], SLACK)


@pytest.mark.parametrize("out_kind", KINDS)
@pytest.mark.parametrize("activation", list(oracles.ACTIVATIONS))
def test_output_stage(run, activation, out_kind):
    check_output_stage(functools.partial(run, jk.linear), "int8-static", activation, out_kind)


@pytest.mark.parametrize(
    "tile", [(16, 32), (64, 128), (128, 192), (64, 64, 1, False), (128, 128, 1, False)]
)
@pytest.mark.parametrize("kind", ["int8-static", "fp8"])
def test_output_stage_of_larger_tiles(hopper, monkeypatch, kind, tile):
    linear = functools.partial(jk.linear, fast_accumulation=True, implementation="cuda")
    with forced(monkeypatch, "for_linear", tiling.Tiling(*tile)):
        for activation, out_kind in itertools.product(oracles.ACTIVATIONS, KINDS):
            check_output_stage(linear, kind, activation, out_kind)


def check_output_stage(linear, kind, activation, out_kind):
    x, weight, bias = operands(kind, 150, 128, 400, weight_kind=kind.removesuffix("-static"))
    out = linear(x, weight, bias, activation=activation, out_format=format_of(out_kind, 20))
    expected = oracles.linear(x, weight, bias, activation)
    assert_rounded(out, expected, output_slack(expected, out_kind, activation))


@pytest.mark.parametrize("scale", [1e-7, 2**-7, 0.02, 2**7, 1e4])
@pytest.mark.parametrize("activation", GELUS)
def test_gelu_into_float8_over_its_whole_range(run, activation, scale):
    far = np.geomspace(1e-9, 1e30, 1000)
    bias = np.concatenate([np.linspace(-9, 9, 14383), far, -far, [np.nan]]).astype(F32)
    zeros, fmt = np.zeros((16384, 8), BF16), jk.Format(FP8, scale=scale)
    out = run(jk.linear, zeros[:1], zeros, bias, activation=activation, out_format=fmt)
    assert np.isnan(exact(out)[0, -1])
    expected = np.clip(oracles.ACTIVATIONS[activation](exact(bias[:-1])), -448 * scale, 448 * scale)
    got = jk.QArray(out.qvalue[0, :-1], scale)
    assert_rounded(got, expected, float8_gelu_error(expected))
    ideal = (expected / scale).astype(FP8)
    assert np.mean((exact(got.qvalue) != exact(ideal)) & (np.abs(expected) > 1e-4)) < 0.01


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


@pytest.mark.parametrize(("size", "depth"), [(8, 8192), (1024, 8192), (16, 45), (3, 7), (5, 102)])
def test_int8_accumulates_exactly(run, size, depth):
    codes = np.random.default_rng(0).integers(100, 128, (2, size, depth)).astype(np.int8)
    out = run(jk.linear, jk.QArray(codes[0], 1), jk.QArray(codes[1], 1), out_format=F32)
    assert_array_equal(out, (exact(codes[0]) @ exact(codes[1]).T).astype(F32))


@pytest.mark.parametrize("size", [8, 1024])
def test_float8_keeps_long_sums(run, size):
    x, weight = (stored(np.abs(normal(name, size, 16384)), "fp8") for name in "xw")
    out = run(jk.linear, x, weight, out_format=F32)
    assert np.abs(exact(out) / oracles.linear(x, weight) - 1).max() < 0.005


@pytest.mark.parametrize("fast", [False, True])
def test_float8_sums_lose_far_less_than_float8_itself(run, fast):
    floats = normal("x", 1024, 3072), normal("weight", 1024, 3072)
    x, weight = (stored(values, "fp8") for values in floats)
    out = run(jk.linear, x, weight, out_format=F32, fast_accumulation=fast)
    expected = oracles.linear(x, weight)
    of_float8 = oracles.relative_error(expected, oracles.linear(*floats))
    assert oracles.relative_error(out, expected) < of_float8 / (10 if fast else 50)


@pytest.mark.parametrize("rows", [7, 50, 7000])
def test_nan_stays_in_its_row(run, rows):
    x, weight, _ = operands("bf16", rows, 40, 2048)
    out = exact(run(jk.linear, x.at[3, 7].set(np.nan), weight))
    assert_array_equal(np.isnan(out).any(-1), np.arange(rows) == 3)


@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("x_kind", ["f32", "bf16"])
@pytest.mark.parametrize("depth", [16, 64])
def test_int4_weights_that_xla_would_fuse_into_its_matmul(x_kind, group_size, depth):
    x = stored(normal("x", 32, depth), x_kind)
    fmt = jk.Format(oracles.INT4, group_size=group_size, symmetric=group_size is None)
    weight = jk.quantize(stored(normal("weight", 16, depth), "f32"), fmt)
    bias = stored(normal("bias", 16), "f32")
    f = jax.jit(functools.partial(jk.linear, out_format=F32, implementation="xla"))
    assert_rounded(f(x, weight, bias), oracles.linear(x, weight, bias), SLACK)
    assert "optimization_barrier" in f.lower(x, weight, bias).as_text()
    own = jax.jit(lambda x, weight: x @ jk.dequantize(weight, implementation="xla").T)
    assert_rounded(own(x, weight), oracles.linear(x, weight), SLACK)


MIXED = ["f32", *INPUTS, "int4-asymmetric"]


@pytest.mark.parametrize("x_kind", MIXED)
@pytest.mark.parametrize("weight_kind", MIXED)
def test_any_mix_of_operands_at_an_odd_size(x_kind, weight_kind):
    def make(name, kind, rows):
        if kind in INPUTS or kind == "f32":
            return matrix(name, kind, rows, 45, deviation=0.4)
        return oracles.in_groups(normal(name, rows, 45, deviation=0.4), grouped(kind, 16))

    x, weight = make("x", x_kind, 5), make("weight", weight_kind, 7)
    bias = stored(normal("bias", 7), "f32")
    out = jk.linear(x, weight, bias, out_format=F32)
    assert_rounded(out, oracles.linear(x, weight, bias), SLACK)


def test_a_quantized_weight_passes_the_gradient_to_x():
    x, weight = stored(normal("x", 3, 32), "f32"), jk.quantize(normal("w", 8, 32), INT8)
    gradient = jax.grad(lambda x: jk.linear(x, weight).sum())(x)
    assert_rounded(gradient, np.tile(exact(weight).sum(0), (3, 1)))
