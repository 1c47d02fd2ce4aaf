from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.oracles import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    assert_rounded,
    exact,
    format_of,
    normal,
    stored,
)

SHAPES = [(1,), (3, 8), (5, 33), (37, 72), (2, 9, 384), (9, 1000), (3, 3072), (2, 50000), (0, 64)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("source", "kind"), [("bf16", "int8"), ("f16", "fp8"), ("f32", "fp8-static")]
)
def test_round_trip(run, shape, source, kind):
    x = stored(normal("x", *shape), source)
    q = run(jk.quantize, x, format_of(kind))
    assert_rounded(q, exact(x))
    if kind.endswith("static"):
        assert q.scale.shape == (1,) * x.ndim
    else:
        absmax = np.abs(exact(x)).max(-1, keepdims=True)
        assert_allclose(q.scale, absmax / (127 if kind == "int8" else 448), rtol=1e-6)
    restored = run(jk.dequantize, q, x.dtype)
    assert restored.dtype == x.dtype
    assert_rounded(restored, exact(q), slack=1e-6)


@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_jit_keeps_the_rounding_of_a_round_trip(run, dtype):
    def round_trip(x, implementation):
        q = jk.quantize(x, dtype, implementation=implementation)
        return jk.dequantize(q, implementation=implementation)

    x = stored(normal("x", 8, 64), "f32")
    jitted = run(jax.jit(round_trip, static_argnames="implementation"), x)
    assert_allclose(jitted, run(round_trip, x), rtol=1e-6)


def test_int8_rounds_half_to_even_and_saturates(run):
    x = np.array([0.5, 1.5, 2.5, -0.5, -2.5, 300, -300, np.nan, np.inf, -np.inf], np.float32)
    q = run(jk.quantize, x, jk.Format(INT8, scale=1))
    assert_array_equal(q.qvalue, [0, 2, 2, 0, -2, 127, -128, 0, 127, -128])


def test_float8_saturates(run):
    x = np.array([1000, -1000, np.inf, 17, 19, np.nan], np.float32)
    q = run(jk.quantize, x, jk.Format(FP8, scale=1))
    assert_array_equal(exact(q.qvalue), [448, -448, 448, 16, 20, np.nan])


@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_a_row_that_is_zero_or_not_finite_leaves_the_others_alone(run, dtype):
    x = normal("x", 5, 256).astype(np.float32)
    x[0], x[1, 200], x[2, 3] = 0, np.nan, -np.inf
    q = run(jk.quantize, x, dtype)
    restored = np.asarray(run(jk.dequantize, q))
    assert q.scale[0, 0] == 1 and not restored[0].any()
    assert np.isnan(restored[1:3]).all()
    assert_rounded(jax.tree.map(lambda leaf: leaf[3:], q), exact(x[3:]))


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e-6, F16), (6e4, F16), (1e30, F32), (1e-30, F32), (1e-36, BF16)]
)
def test_extreme_magnitudes(run, size, dtype):
    x = (np.linspace(-1, 1, 64) * size).astype(dtype)
    assert_rounded(run(jk.quantize, x, INT8), exact(x), slack=1e-6 * size)


def test_lengths(run):
    x = stored(normal("x", 4, 5, 64), "bf16")
    lengths = np.array([2, -1, 9, 5])
    real = np.arange(5) < lengths[:, None]
    q = run(jk.quantize, x, INT8, lengths=lengths)
    assert_rounded(jax.tree.map(lambda leaf: leaf[real], q), exact(x)[real])


def test_int4_grids():
    x = np.array([4, -4, 1], np.float32)
    assert_array_equal(exact(jk.quantize(x, jnp.int4).qvalue), [7, -7, 2])
    full = jk.quantize(x, jk.Format(jnp.int4, full_range=True))
    assert_array_equal(exact(full.qvalue), [7, -8, 2])
    assert full.scale == 0.5


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("dtype", "group_size"), [(INT8, 3), (jnp.int4, 32), (INT8, 500)])
def test_groups(dtype, group_size, symmetric):
    x = stored(normal("x", 3, 77), "f32")
    q = jk.quantize(x, jk.Format(dtype, group_size=group_size, symmetric=symmetric))
    assert q.scale.shape == (3, -(-77 // group_size))
    assert_rounded(q, exact(x))
    assert_rounded(jk.dequantize(q), exact(q), slack=1e-6)


def test_a_short_asymmetric_group_ignores_its_padding():
    x = np.linspace(100, 101, 56, dtype=np.float32)
    q = jk.quantize(x, jk.Format(INT8, group_size=32, symmetric=False))
    assert np.abs(exact(q) - x).max() <= 0.5 / 255


@pytest.mark.parametrize("value", [0, 0.1, 1e-6])
def test_a_constant_asymmetric_group_is_exact(value):
    x = np.full(16, value, np.float32)
    assert_array_equal(jk.dequantize(jk.quantize(x, jk.Format(INT8, symmetric=False))), x)


@pytest.mark.parametrize(("bits", "dtype"), [(8, INT8), (4, jnp.int4)])
@pytest.mark.parametrize("grid", ["sym", "asym"])
def test_full_range_is_deepspeeds_grid(bits, dtype, grid):
    recorded = np.load(Path(__file__).with_name("original_kernels.npz"))
    fmt = jk.Format(dtype, symmetric=grid == "sym", full_range=True)
    q = jk.quantize(recorded["quant_64.x"], fmt)
    params = recorded[f"quant_64.int{bits}_{grid}.params"]
    assert_allclose(q.scale, params[:, :1], rtol=1e-6)
    restored = exact(recorded[f"quant_64.int{bits}_{grid}.restored"])
    assert np.abs(np.rint((exact(q) - restored) / params[:, :1])).max() <= 1


def test_premultiply():
    x, factor = normal("x", 4, 16), np.linspace(0.5, 2, 16)
    assert_rounded(jk.quantize(x, jk.Format(INT8, premultiply=factor)), x * factor)


def test_fake_quantize_is_straight_through_until_it_clamps():
    x = jnp.array([0.4, -1.6, 200.0, -200.0])
    fmt = jk.Format(INT8, scale=1)
    assert_array_equal(jk.fake_quantize(x, fmt), [0, -2, 127, -128])
    assert_array_equal(jax.grad(lambda x: jk.fake_quantize(x, fmt).sum())(x), [1, 1, 0, 0])
    assert_array_equal(jax.grad(lambda x: jk.fake_quantize(x, FP8).sum())(x), [1, 1, 1, 1])


@pytest.mark.parametrize(("dtype", "largest"), [(INT8, 127), (FP8, 448)])
def test_fake_quantize_passes_the_gradient_of_a_value_that_set_the_scale(dtype, largest):
    x = normal("x", 1000, 4).astype(F32)
    fmt = jk.Format(dtype, scale=np.abs(x).max(-1, keepdims=True) / largest)
    assert_array_equal(jax.grad(lambda x: jk.fake_quantize(x, fmt).sum())(x), 1)


def test_lengths_may_be_a_list_of_traced_numbers():
    f = jax.jit(lambda n: jk.quantize(jnp.ones((2, 3, 8)), INT8, lengths=[n, 1]))
    assert_array_equal(f(2).qvalue[0, :2], 127)
