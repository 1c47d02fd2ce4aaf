import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.ops import tiling
from tests import oracles
from tests.ops.matmuls import INPUTS, forced, operands, tilings
from tests.oracles import (
    BF16,
    F32,
    FP8,
    INT8,
    KINDS,
    assert_quantized,
    assert_rounded,
    exact,
    format_of,
    grouped,
    normal,
    stored,
)
from tests.programs import handlers_in, lowered_for_cuda

SLACK = 1e-4
STATIC_FP8 = jk.Format(FP8, scale=0.1)


@pytest.fixture(params=["few", "small tiles", "large tiles"])
def rows(request, monkeypatch):
    """Rows for each kind of kernel. A forced tiling needs its own, since JAX caches by shape."""
    if request.param != "large tiles":
        return {"few": 3, "small tiles": 700}[request.param]
    monkeypatch.setattr(
        tiling, "for_norm", lambda p, _: tiling.Tiling(128, 192, -(-p.columns // 192))
    )
    return 333


class Call:
    """Random arguments, with their `total` and its norm."""

    def __init__(self, kind, rows, depth, width, skip="bf16", **norm):
        x, weight, bias = operands(kind, rows, depth, width)
        skip = skip and stored(normal("skip", *x.shape[:-1], width), skip)
        gamma, beta = stored(normal("gamma", width), "f32"), stored(normal("beta", width), "bf16")
        self.args, self.options = (x, weight, skip, gamma, beta), {"bias": bias, **norm}
        self.total = oracles.linear(x, weight, bias) + (0 if skip is None else exact(skip))
        self.normed = oracles.layer_norm(self.total, gamma, beta, **norm)

    def __call__(self, **options):
        return jk.linear_skip_layer_norm(*self.args, **self.options, **options)


def handlers(f, *args):
    return handlers_in(lowered_for_cuda(f, *args))


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_product_is_not_rounded(run, rows, kind, post_norm):
    call = Call(kind, (2, rows), 256, 384)
    out, residual = run(call, fast_accumulation=True, post_norm=post_norm, out_format=STATIC_FP8)
    assert residual.dtype == BF16
    assert_rounded(out, call.normed, SLACK)
    assert_rounded(residual, call.normed if post_norm else call.total, SLACK)


@pytest.mark.parametrize("rows", [0, 1, 30, 2100])
@pytest.mark.parametrize("width", [1, 8, 33, 200, 1000, 1536, 4096])
def test_widths(run, rows, width):
    call = Call("int8", rows, 72, width)
    out, residual = run(call, out_format=F32)
    assert_rounded(out, call.normed, SLACK)
    assert_rounded(residual, call.total, SLACK)


@pytest.mark.parametrize(("kind", "tile"), tilings(tiling.norm_times, columns=976), ids=str)
def test_every_tiling(hopper, monkeypatch, kind, tile):
    """With several tiles for each warpgroup, ragged edges, skipped tiles and two exchanges."""
    call = Call(kind.removesuffix("-fast"), (3, 4100), 304, 976)
    lengths = np.array([4100, 300, 3000])
    real = np.arange(4100) < lengths[:, None]
    with forced(monkeypatch, "for_norm", tile):
        results = call(out_format=INT8, lengths=lengths, fast_accumulation=kind.endswith("fast"))
    out, residual = jax.tree.map(lambda leaf: np.asarray(leaf)[real], results)
    assert_quantized(out, call.normed[real], jk.Format(INT8), SLACK)
    assert_rounded(residual, call.total[real], SLACK)


@pytest.mark.parametrize("tile", [tiling.Tiling(4, 8), tiling.Tiling(8, 16)], ids=str)
@pytest.mark.parametrize("lengths", [[0, 0, 0], [5, 0, 2]])
def test_lengths_with_few_rows(hopper, monkeypatch, lengths, tile):
    call, real = Call("bf16", (3, 5), 64, 256), np.arange(5) < np.array(lengths)[:, None]
    with forced(monkeypatch, "for_norm", tile):
        out, _ = call(lengths=np.array(lengths))
    assert_rounded(np.asarray(out)[real], call.normed[real], SLACK)


@pytest.mark.parametrize("skip", [None, *KINDS])
def test_kinds_of_skip(run, rows, skip):
    call = Call("int8", rows, 64, 400, skip, rms=skip in ("f16", "int8"))
    out, residual = run(call, out_format=F32, residual_format=F32)
    assert_rounded(out, call.normed, SLACK)
    assert_rounded(residual, call.total, SLACK)


@pytest.mark.parametrize(("out_kind", "residual_kind"), list(zip(KINDS, KINDS[::-1], strict=True)))
def test_kinds_of_result(run, rows, out_kind, residual_kind):
    call = Call("bf16", rows, 64, 400)
    formats = {
        "out_format": format_of(out_kind, 20),
        "residual_format": format_of(residual_kind, 20),
    }
    out, residual = run(call, **formats)
    assert_rounded(out, call.normed, SLACK)
    assert_rounded(residual, call.total, SLACK)


def test_premultiply_is_for_out_alone_and_a_static_scale_may_differ_by_row(run, rows):
    call, factors = Call("bf16", rows, 64, 400), np.exp(normal("factors", 400)).astype(F32)
    scales = (0.1 * np.exp(normal("scales", rows, 1) / 4)).astype(F32)
    formats = jk.Format(INT8, premultiply=factors), jk.Format(FP8, scale=scales)
    out, residual = run(call, post_norm=True, out_format=formats[0], residual_format=formats[1])
    assert_quantized(out, call.normed * factors, jk.Format(INT8), SLACK * factors.max())
    assert_rounded(residual, call.normed, SLACK)


@pytest.mark.parametrize("grid", ["int4", "int8-asymmetric", "int4-full"])
def test_formats_that_only_the_norm_writes(run, grid):
    call, fmt = Call("bf16", 70, 64, 256), grouped(grid, 32)
    assert_quantized(run(call, out_format=fmt)[0], call.normed, fmt, SLACK)


def normalized(run, total, **options):
    """The norm of `total`, most of which comes from the product."""
    rows, width = total.shape
    bias = total[0]
    x, weight = np.zeros((rows, 8), BF16), np.zeros((width, 8), BF16)
    args = x, weight, total - bias, np.ones(width, F32)
    return exact(run(jk.linear_skip_layer_norm, *args, bias=bias, **options)[0])


def test_a_mean_that_dwarfs_the_deviation(run, rows):
    total = (10_000 + normal("total", rows, 1000)).astype(F32)
    assert np.abs(normalized(run, total) - oracles.layer_norm(total, 1)).max() < 0.01


@pytest.mark.parametrize("column", [0, 64, 128, 192, 999])
def test_an_outlier_in_the_first_column_of_a_tile(run, rows, column):
    total = np.tile(normal("total", 1000).astype(F32), (rows, 1))
    total[:, column] = 3000
    np.testing.assert_allclose(normalized(run, total), oracles.layer_norm(total, 1), 1e-5, 1e-5)


@pytest.mark.parametrize("epsilon", [0, 1e-12])
@pytest.mark.parametrize("value", [3.3, 1000.1])
def test_a_constant_row_gives_beta(run, rows, epsilon, value):
    assert_array_equal(normalized(run, np.full((rows, 1000), value, F32), epsilon=epsilon), 0)


@pytest.mark.parametrize("out_format", [BF16, INT8])
def test_nan_stays_in_its_row(run, rows, out_format):
    x, weight, skip, gamma, _ = Call("bf16", rows, 64, 400).args
    args = x.at[0, 7].set(np.nan), weight, skip.at[2, 399].set(np.inf), gamma
    out, _ = run(jk.linear_skip_layer_norm, *args, out_format=out_format)
    spoiled = np.isin(np.arange(rows), [0, 2])[:, None]
    assert_array_equal(np.isnan(exact(out)), np.broadcast_to(spoiled, out.shape))


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("rows", [1, 128, 1000, 32768])
@pytest.mark.parametrize("width", [384, 768, 1024])
def test_it_is_one_kernel_up_to_a_width_of_1024(hopper_plan, width, rows, fast):
    def f(x, weight, skip):
        codes = jk.QArray(x, 1), jk.QArray(weight, 1)
        options = {"out_format": STATIC_FP8, "fast_accumulation": fast}
        return jk.linear_skip_layer_norm(*codes, skip, np.ones(width, F32), **options)

    shapes = ((rows, width), FP8), ((width, width), FP8), ((rows, width), BF16)
    assert handlers(f, *(jax.ShapeDtypeStruct(*s) for s in shapes)) == ["linear_skip_layer_norm"]


def test_the_norm_is_a_kernel_where_the_matmul_is_not(kernels):
    call = Call("f32", 5, 64, 64)
    assert handlers(call) == ["skip_layer_norm"]
    steps = [step[:2] for step in jk.explain(call, platform="cuda")]
    assert steps == [("linear", "xla"), ("skip_layer_norm", "cuda")]
    assert_rounded(call(out_format=F32)[0], call.normed, SLACK)


def test_the_gradient_does_not_repeat_the_product(hopper_plan):
    def loss(x, weight):
        return jk.linear_skip_layer_norm(x, weight, None, np.ones(64, F32))[0].sum()

    text = lowered_for_cuda(jax.grad(loss, (0, 1)), *operands("bf16", 5, 32, 64)[:2])
    assert text.count("dot_general") == 2  # One for each gradient.
    assert text.count("@jaxkern_linear") == 1


@pytest.mark.parametrize("mapped", [2, 3], ids=["skip", "gamma"])
def test_a_vmap_of_the_norm_alone_multiplies_once(mapped):
    call = Call("bf16", 5, 32, 64)

    def f(argument):
        args = *call.args[:mapped], argument, *call.args[mapped + 1 :]
        return jk.linear_skip_layer_norm(*args, out_format=F32)[0]

    both = np.stack([call.args[mapped], call.args[mapped][::-1]])
    assert "f32[5,64] = jaxkern_linear[" in str(jax.make_jaxpr(jax.vmap(f))(both))
    np.testing.assert_allclose(jax.vmap(f)(both), [f(one) for one in both], atol=SLACK)
