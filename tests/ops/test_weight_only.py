"""The matmuls with 16-bit activations and a quantized weight."""

import itertools
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern import dispatch
from jaxkern.ops import tiling, weight_only_plan
from tests import oracles
from tests.ops.matmuls import SLACK, forced, output_slack
from tests.oracles import (
    BF16,
    F16,
    F32,
    INT4,
    INT8,
    KINDS,
    assert_rounded,
    exact,
    format_of,
    grouped,
    in_groups,
    normal,
    relative_error,
    stored,
)
from tests.programs import lowered_for_cuda
from tests.runners import run_on_portable_too  # noqa: F401

HALVES = ["bf16", "f16"]
ROWS = [3, 200, 5000]  # For mma.sync, for wgmma, and for a copy of the weight.
TILES = list(weight_only_plan.times(tiling.Problem(100, 256, 8192, False), 4, 128, dispatch.HOPPER))


def weight_of(dtype, columns, depth, group_size=None, symmetric=False):
    """Its values are exact in 16 bits, so that every kernel has to give the same sums."""
    random, limits = np.random.default_rng(0), jax.numpy.iinfo(dtype)
    codes = random.integers(limits.min, limits.max + 1, (columns, depth)).astype(np.int8)
    groups = (columns, -(-depth // (group_size or depth)))
    scale = 2.0 ** (random.integers(-2, 1, groups) - limits.bits - int(np.log2(depth) / 2) + 2)
    offset = None if symmetric else scale * random.integers(-5, 6, groups)
    return jk.QArray(codes.astype(dtype), scale, offset, group_size)


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(("dtype", "group_size"), [(INT4, 64), (INT8, None)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 32, 1), (0, 64, 64), ((2, 7), 4128, 203), (300, 800, 1000), (4001, 96, 333)],
)
def test_shapes(run, kind, dtype, group_size, rows, depth, columns):
    x = stored(normal("x", *np.atleast_1d(rows), depth), kind)
    weight = weight_of(dtype, columns, depth, group_size)
    bias = stored(normal("bias", columns), "f32")
    out = run(jk.linear, x, weight, bias)
    assert out.dtype == x.dtype
    assert_rounded(out, oracles.linear(x, weight, bias), SLACK)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tiling(hopper, monkeypatch, tile):
    """With ragged edges, a short last group, and tiles that are skipped."""
    lengths = np.array([290, 3, 0, 250])
    real = np.arange(290) < lengths[:, None]
    grids = [(32, False), (64, True), (96, False), (256, False), (None, True)]
    codes = [INT4, INT8]
    if tile.tile_columns == 112:
        grids, codes = grids[-2:], [INT4]
    with forced(monkeypatch, "plan", tile, weight_only_plan):
        for kind, dtype, grid in itertools.product(HALVES, codes, grids):
            x, weight = stored(normal("x", 4, 290, 2208), kind), weight_of(dtype, 203, 2208, *grid)
            out = jk.linear(x, weight, lengths=lengths, out_format=F32, implementation="cuda")
            assert_rounded(np.asarray(out)[real], oracles.linear(x, weight)[real], 2 * SLACK)


@pytest.mark.parametrize("tile", [(32, 64), (256, 128)])
@pytest.mark.parametrize("dtype", [INT4, INT8])
def test_a_block_that_takes_several_tiles(hopper, monkeypatch, dtype, tile):
    lengths = np.array([2900, 0, 700])
    real = np.arange(2900) < lengths[:, None]
    x, weight = stored(normal("x", 3, 2900, 416), "bf16"), weight_of(dtype, 2008, 416, 32)
    bias = stored(normal("bias", 2008), "f32")
    with forced(monkeypatch, "plan", tiling.Tiling(*tile), weight_only_plan):
        out = jk.linear(x, weight, bias, lengths=lengths)
    assert_rounded(np.asarray(out)[real], oracles.linear(x[real], weight, bias), SLACK)


def test_a_cluster_with_more_blocks_than_stages_and_rows(hopper, monkeypatch):
    x, weight = stored(normal("x", 1, 32), "bf16"), weight_of(INT4, 8, 32)
    with forced(monkeypatch, "plan", tiling.Tiling(64, 64, 2), weight_only_plan):
        assert_rounded(jk.linear(x, weight), oracles.linear(x, weight), SLACK)


@pytest.mark.parametrize(
    "tile",
    [tiling.Tiling(16, 112, hopper=False), tiling.Tiling(128, 128, 2), tiling.Tiling(64, 64)],
    ids=str,
)
def test_output_stage(hopper, monkeypatch, tile):
    x, weight = stored(normal("x", 150, 256), "bf16"), weight_of(INT4, 203, 256, 128)
    bias = stored(normal("bias", 203), "bf16")
    with forced(monkeypatch, "plan", tile, weight_only_plan):
        for activation, kind in zip(itertools.cycle(oracles.ACTIVATIONS), KINDS):
            out = jk.linear(x, weight, bias, activation=activation, out_format=format_of(kind, 20))
            expected = oracles.linear(x, weight, bias, activation)
            assert_rounded(out, expected, SLACK + output_slack(expected, kind, activation))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("grid", oracles.GRIDS)
def test_it_is_about_as_close_as_a_16_bit_weight(run, grid, kind, rows):
    """Activations with a mean add up whatever error a whole group shares."""
    x = stored(normal("x", rows, 512) + 1, kind)
    weight = in_groups(normal("weight", 512, 512, deviation=0.02), grouped(grid, 128))
    expected = oracles.linear(x, weight)
    of_rounding = relative_error(oracles.linear(x, stored(exact(weight), kind)), expected)
    assert relative_error(run(jk.linear, x, weight, out_format=F32), expected) < 2 * of_rounding


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(
    ("rows", "fmt"), [(8, grouped("int4-asymmetric", 32)), *((n, grouped("int8")) for n in ROWS)]
)
def test_few_rows_and_bare_codes_round_no_weight(run, kind, rows, fmt):
    x, weight = stored(normal("x", rows, 512), kind), in_groups(normal("w", 512, 512) / 20, fmt)
    assert_rounded(run(jk.linear, x, weight, out_format=F32), oracles.linear(x, weight), SLACK)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("grid", ["int4-asymmetric", "int8"])
def test_weights_beyond_the_range_of_float16(run, grid, rows):
    x = stored(normal("x", rows, 256), "f16")
    values = normal("weight", 64, 256) * np.geomspace(1e-12, 1e12, 64)[:, None]
    values[22::2, 32:64] = 0  # Such a group has a scale of 1, whatever the others have.
    weight = in_groups(values, grouped(grid, 32))
    got, expected = exact(run(jk.linear, x, weight, out_format=F32)), oracles.linear(x, weight)
    sizes = np.linalg.norm(exact(weight), axis=1) * np.sqrt(rows)
    assert (np.linalg.norm(got - expected, axis=0) < 2e-3 * sizes).all()


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("kind", HALVES)
def test_nan_stays_in_its_row_and_its_column(run, kind, rows):
    x, values = stored(normal("x", rows, 160), kind), normal("weight", 200, 160).astype(F32)
    values[77, 150] = np.nan
    weight = jk.quantize(values, grouped("int4-asymmetric", 32))
    out = exact(run(jk.linear, x.at[1, 0].set(np.nan), weight))
    assert_array_equal(np.isnan(out), (np.arange(rows) == 1)[:, None] | (np.arange(200) == 77))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(("scale", "offset"), [((1, 1), None), ((1, 4), (40, 1)), ((1, 1), (1, 4))])
def test_scales_and_offsets_that_broadcast(run, kind, rows, scale, offset):
    full = weight_of(INT4, 40, 128, 32)
    offset = offset and full.offset[: offset[0], : offset[1]]
    weight = jk.QArray(full.qvalue, full.scale[: scale[0], : scale[1]], offset, 32)
    x = stored(normal("x", rows, 128), kind)
    assert_rounded(run(jk.linear, x, weight), oracles.linear(x, weight), SLACK)


@pytest.mark.parametrize(("depth", "group_size"), [(45, None), (96, 16), (100, 48)])
@pytest.mark.parametrize("dtype", [INT4, INT8])
def test_other_groups_and_depths_go_through_a_copy(run, dtype, depth, group_size):
    x, weight = stored(normal("x", 130, depth), "f16"), weight_of(dtype, 21, depth, group_size)
    assert_rounded(run(jk.linear, x, weight), oracles.linear(x, weight), SLACK)


@pytest.mark.parametrize(("rows", "implementation"), [(4, "xla"), (130, "cuda")])
def test_a_copy_is_the_default_only_with_many_rows(kernels, rows, implementation):
    x, weight = np.ones((rows, 96), BF16), weight_of(INT4, 8, 96, 16)
    (step,) = jk.explain(jk.linear, x, weight, platform="cuda")
    assert step.implementation == implementation


@pytest.mark.parametrize("rows", [1, 16, 100, 512])
def test_the_kernel_reads_the_weight_as_it_is_stored(kernels, rows):
    floats = jax.ShapeDtypeStruct((14336, 4096), BF16)
    weight = jax.eval_shape(lambda w: jk.quantize(w, grouped("int4-asymmetric", 128)), floats)
    with jk.plan_for(None if rows < 100 else "9.0"):
        text = lowered_for_cuda(jk.linear, jax.ShapeDtypeStruct((rows, 4096), BF16), weight)
    assert re.findall(r"= stablehlo\.(\S+ @?\w*)", text) == [
        "custom_call @jaxkern_weight_only_linear"
    ]


@pytest.mark.parametrize("lengths", [None, np.int32(5000)])
def test_on_other_cards_the_copy_goes_to_xla_unless_there_is_padding_to_skip(kernels, lengths):
    x, weight = jax.ShapeDtypeStruct((8192, 1024), BF16), weight_of(INT4, 1024, 1024, 128)
    with jk.plan_for("8.0"):
        text = lowered_for_cuda(lambda x, weight: jk.linear(x, weight, lengths=lengths), x, weight)
    assert "@jaxkern_dequantize" in text and ("dot_general" in text) == (lengths is None)


def test_a_stack_reads_its_int4_weights_in_place(kernels):
    blocks = [jk.Block.init(key, 64, 2, 128) for key in jax.random.split(jax.random.key(0), 3)]
    recipe = jk.Recipe(grouped("int4-asymmetric", 32))
    stacked = jk.StackedBlocks.of(jk.quantize_blocks(blocks, recipe))
    text = lowered_for_cuda(jk.transformer_stack, stacked, np.ones((1, 8, 64), BF16))
    assert set(re.findall(r"= stablehlo\.(\w+).*xi4>", text)) == {"custom_call"}


@pytest.mark.parametrize("batch", [1, 8, 200])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("fmt", [grouped("int4-asymmetric", 32), grouped("int8")])
def test_a_stack_loses_no_more_than_in_16_bits(run, fmt, dtype, batch):
    keys = jax.random.split(jax.random.key(0), 2)
    blocks = [jk.Block.init(key, 128, 2, 256, dtype=dtype) for key in keys]
    blocks = jk.StackedBlocks.of(jk.quantize_blocks(blocks, jk.Recipe(fmt)))
    x = normal("x", batch, 24, 128).astype(dtype)
    lengths = np.random.default_rng(0).integers(1, 25, batch)
    real = np.arange(24) < lengths[:, None]
    stack = jax.jit(jk.transformer_stack, static_argnames="implementation")
    out, expected = run(stack, blocks, x, lengths=lengths), x
    for block in blocks:
        expected = oracles.block(block, expected, allowed=real[:, None, None])
    assert relative_error(exact(out)[real], expected[real]) < 2 * oracles.ROUNDING[out.dtype][0]


def test_the_gradient_reaches_x(run):
    x, weight = stored(normal("x", 3, 64), "bf16"), weight_of(INT4, 8, 64, 32)

    def gradient(x, implementation):
        f = lambda x: jk.linear(x, weight, out_format=F32, implementation=implementation).sum()  # noqa: E731
        return jax.value_and_grad(f)(x)

    assert_rounded(run(gradient, x)[1], np.tile(exact(weight).sum(0), (3, 1)))
