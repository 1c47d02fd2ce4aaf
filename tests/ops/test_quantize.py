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
    GRIDS,
    INT4,
    INT8,
    assert_quantized,
    assert_rounded,
    exact,
    format_of,
    grouped,
    normal,
    recorded,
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
@pytest.mark.parametrize("grid", ["int8", "int4", "int8-asymmetric", "int4-asymmetric"])
def test_extreme_magnitudes(run, size, dtype, grid):
    x = (np.linspace(-1, 1, 64) * size).astype(dtype)
    assert_rounded(run(jk.quantize, x, grouped(grid)), exact(x), slack=1e-6 * size)


@pytest.mark.parametrize("group_size", [None, 16, 24])
@pytest.mark.parametrize(("grid", "width"), [("int8", 64), ("int4", 35), ("int4", 3)])
def test_lengths(run, group_size, grid, width):
    x = stored(normal("x", 4, 5, width), "bf16")
    lengths = np.array([2, -1, 9, 5])
    real = np.arange(5) < lengths[:, None]
    q = run(jk.quantize, x, grouped(grid, group_size), lengths=lengths)
    assert_rounded(jax.tree.map(lambda leaf: leaf[real], q), exact(x)[real])


def test_int4_grids(run):
    x = np.array([4, -4, 1], np.float32)
    assert_array_equal(exact(run(jk.quantize, x, INT4).qvalue), [7, -7, 2])
    full = run(jk.quantize, x, jk.Format(INT4, full_range=True))
    assert_array_equal(exact(full.qvalue), [7, -8, 2])
    assert full.scale == 0.5


def test_a_format_takes_numpy_options(run):
    fmt = jk.Format(INT4, group_size=np.int64(8), symmetric=np.False_, full_range=np.True_)
    assert (type(fmt.group_size), type(fmt.symmetric), type(fmt.full_range)) == (int, bool, bool)
    check_grid(run, stored(normal("x", 2, 32), "f32"), fmt)


def test_int4_rounds_half_to_even_and_saturates(run):
    x = np.array([0.5, 1.5, 2.5, -0.5, -2.5, 30, -30, np.nan, np.inf, -np.inf], np.float32)
    q = run(jk.quantize, x, jk.Format(INT4, scale=1))
    assert_array_equal(exact(q.qvalue), [0, 2, 2, 0, -2, 7, -8, 0, 7, -8])


def check_grid(run, x, fmt):
    q = run(jk.quantize, x, fmt)
    assert_quantized(q, exact(x), fmt)
    assert_rounded(run(jk.dequantize, q, x.dtype), exact(q), slack=1e-6)
    faked = run(jk.fake_quantize, x, fmt)
    assert faked.dtype == x.dtype
    assert_rounded(faked, exact(q), slack=1e-6)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("width", "group_size"), [(200, 32), (200, None), (77, 10)])
def test_every_grid(run, grid, width, group_size):
    check_grid(run, stored(normal("x", 5, width), "f32"), grouped(grid, group_size))


# The kernel spreads up to a million values thinly, so the larger shapes take other teams.
GROUPS = [
    ((3, 64), 8),
    ((2, 3, 1000), 256),
    ((2, 9000), 64),
    ((3, 1000), 24),
    ((3, 2048), 512),
    ((9, 72), 12),
    ((7, 77), 3),
    ((7, 33), 1),
    ((7, 34), 4),
    ((7, 34), 7),
    ((5, 77), 500),
    ((5, 7), None),
    ((6, 1002), 128),
    ((2, 16384), None),
    ((300, 17001), None),
    ((1, 50000), None),
    ((3, 100002), 40000),
    ((0, 64), 32),
    ((300, 4096), 32),
    ((1500, 768), 128),
    ((9000, 120), 40),
    ((1100, 1001), 100),
    ((1100, 1002), None),
]


@pytest.mark.parametrize(("shape", "group_size"), GROUPS)
@pytest.mark.parametrize(("kind", "grid"), [("bf16", "int4-asymmetric"), ("f16", "int8")])
def test_any_group_size(run, shape, group_size, kind, grid):
    check_grid(run, stored(normal("x", *shape), kind), grouped(grid, group_size))


@pytest.mark.parametrize("dtype", [INT8, INT4, FP8])
@pytest.mark.parametrize(
    ("width", "group_size", "scales"),
    [(64, None, (2, 3, 1)), (64, 16, (3, 4)), (64, 1, (64,)), (45, 7, (2, 3, 7)), (64, 8, ())],
)
def test_static_scales_broadcast_to_the_groups(run, dtype, width, group_size, scales):
    x = stored(normal("x", 2, 3, width), "f32")
    scale = np.float32(0.6 + np.abs(normal("scale", *scales)))
    fmt = jk.Format(dtype, group_size=group_size, scale=scale)
    q = run(jk.quantize, x, fmt)
    assert q.scale.shape == (1,) * (3 - len(scales)) + scales
    assert_rounded(q, exact(x))
    assert_rounded(run(jk.dequantize, q), exact(q), slack=1e-6)
    assert_rounded(run(jk.fake_quantize, x, fmt), exact(q), slack=1e-6)


def test_a_scale_and_an_offset_of_different_shapes(run):
    codes = np.arange(-48, 48, dtype=np.int8).reshape(3, 32)
    q = jk.QArray(codes, normal("scale", 3, 1), normal("offset", 4), group_size=8)
    assert_rounded(run(jk.dequantize, q), exact(q), slack=2e-5)


@pytest.mark.parametrize(("width", "group_size"), [(24, None), (56, 32), (1024 + 24, 1024)])
def test_padding_never_enters_an_asymmetric_group(run, width, group_size):
    x = np.linspace(100, 101, width, dtype=np.float32)
    q = run(jk.quantize, x, grouped("int8-asymmetric", group_size))
    assert np.abs(exact(q) - x).max() <= 0.5 / 255
    assert_rounded(run(jk.dequantize, q), exact(q), slack=0)  # Not through 16 bits.


@pytest.mark.parametrize("value", [0, 0.1, 1e-6])
@pytest.mark.parametrize("grid", ["int4-asymmetric", "int8-asymmetric-full"])
def test_a_constant_asymmetric_group_is_exact(run, value, grid):
    x = np.full(16, value, np.float32)
    assert_array_equal(run(jk.dequantize, run(jk.quantize, x, grouped(grid, 8))), x)


@pytest.mark.parametrize("grid", ["int4", "fp8", "int8-asymmetric"])
@pytest.mark.parametrize("group_size", [32, 5, 40000])
def test_a_group_that_is_not_finite_leaves_the_others_alone(run, grid, group_size):
    x = normal("x", 6, group_size).astype(F32)
    x[0, -1], x[2, 0], x[4, 3] = np.nan, np.inf, -np.inf
    fmt = grouped(grid, group_size)
    restored = run(jk.dequantize, run(jk.quantize, x.reshape(-1), fmt)).reshape(x.shape)
    assert np.isnan(restored[::2]).all()
    assert_array_equal(restored[1::2], run(jk.dequantize, run(jk.quantize, x[1::2], fmt)))
    assert_array_equal(np.isnan(run(jk.fake_quantize, x, fmt)), np.isnan(restored))


@pytest.mark.parametrize(("bits", "dtype"), [(8, INT8), (4, INT4)])
@pytest.mark.parametrize("grid", ["sym", "asym"])
def test_agrees_with_deepspeed(run, bits, dtype, grid):
    codes, params, restored = (
        recorded()[f"quant_64.int{bits}_{grid}.{part}"] for part in ("codes", "params", "restored")
    )
    fmt = jk.Format(dtype, symmetric=grid == "sym", full_range=True)
    ours = run(jk.quantize, recorded()["quant_64.x"], fmt)
    theirs = jk.interop.from_deepspeed(codes, params, bits=bits)
    assert_allclose(jk.interop.to_deepspeed(ours)[1], params, rtol=1e-6)
    assert np.abs(exact(ours.qvalue) - exact(theirs.qvalue)).max() <= 1
    # DeepSpeed rounds a product to float16 before it adds the offset, and then the sum.
    assert_allclose(run(jk.dequantize, theirs), restored, atol=2**-10 * np.abs(restored).max())


@pytest.mark.parametrize("width", [16, 4096, 33])
def test_premultiply(run, width):
    x, factor = stored(normal("x", 300, width), "bf16"), np.linspace(0.5, 2, width, dtype=F32)
    q = run(jk.quantize, x, jk.Format(INT8, premultiply=factor))
    assert_quantized(q, exact(x) * factor, jk.Format(INT8))


def test_fake_quantize_is_straight_through_until_it_clamps(run):
    x = jnp.array([0.4, -1.6, 200.0, -200.0])
    fmt = jk.Format(INT8, scale=1)
    assert_array_equal(run(jk.fake_quantize, x, fmt), [0, -2, 127, -128])
    assert_array_equal(jax.grad(lambda x: run(jk.fake_quantize, x, fmt).sum())(x), [1, 1, 0, 0])
    assert_array_equal(jax.grad(lambda x: jk.fake_quantize(x, FP8).sum())(x), [1, 1, 1, 1])


@pytest.mark.parametrize(("dtype", "largest"), [(INT8, 127), (FP8, 448)])
def test_fake_quantize_passes_the_gradient_of_a_value_that_set_the_scale(dtype, largest):
    x = normal("x", 1000, 4).astype(F32)
    fmt = jk.Format(dtype, scale=np.abs(x).max(-1, keepdims=True) / largest)
    assert_array_equal(jax.grad(lambda x: jk.fake_quantize(x, fmt).sum())(x), 1)


def test_lengths_may_be_a_list_of_traced_numbers():
    f = jax.jit(lambda n: jk.quantize(jnp.ones((2, 3, 8)), INT8, lengths=[n, 1]))
    assert_array_equal(f(2).qvalue[0, :2], 127)
