import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.oracles import (
    BF16,
    F16,
    F32,
    INT8,
    KINDS,
    assert_quantized,
    assert_rounded,
    exact,
    format_of,
    grouped,
    in_groups,
    normal,
    recorded,
    stored,
)


def vectors(width, kind="f32"):
    return [
        stored(base + normal(name, width, deviation=0.1), kind)
        for name, base in (("gamma", 1), ("beta", 0), ("bias", 0))
    ]


@pytest.mark.parametrize(
    "shape",
    [
        (3, 1),
        (5, 33),
        (7, 64),
        (4097, 384),
        (2, 3, 768),
        (1, 1000),
        (3, 5120),
        (2, 16384),
        (2, 20000),
        (2, 9001),
        (1100, 1001),
        (1100, 1024),
        (2200, 512),
        (0, 64),
        (256,),
    ],
)
@pytest.mark.parametrize("post_norm", [False, True])
def test_any_width(run, shape, post_norm):
    x, skip = stored(normal("x", *shape), "bf16"), stored(normal("skip", *shape), "bf16")
    gamma, beta, bias = vectors(shape[-1])
    out, residual = run(
        jk.skip_layer_norm, x, skip, gamma, beta, bias=bias, post_norm=post_norm, out_format=INT8
    )
    total = exact(x) + exact(skip) + exact(bias)
    normed = oracles.layer_norm(total, gamma, beta)
    assert_rounded(out, normed)
    assert_allclose(out.scale, np.abs(normed).max(-1, keepdims=True) / 127, rtol=1e-5)
    assert residual.dtype == BF16
    assert_rounded(residual, normed if post_norm else total)


@pytest.mark.parametrize("turn", range(len(KINDS)))
@pytest.mark.parametrize(
    ("rms", "shape"), [(False, (9, 200)), (True, (1500, 768)), (False, (9, 77))]
)
def test_each_kind_in_each_role(run, turn, rms, shape):
    x_kind, skip_kind, out_kind, residual_kind = (KINDS * 2)[turn : turn + 4]
    x, skip = stored(normal("x", *shape), x_kind), stored(normal("skip", *shape), skip_kind)
    gamma, beta, _ = vectors(shape[-1], KINDS[turn % 3])
    out, residual = run(
        jk.skip_layer_norm,
        x,
        skip,
        gamma,
        beta,
        rms=rms,
        out_format=format_of(out_kind, 9),
        residual_format=format_of(residual_kind, 9),
    )
    total = exact(x) + exact(skip)
    assert_rounded(out, oracles.layer_norm(total, gamma, beta, rms=rms))
    assert_rounded(residual, total)


def test_layer_norm(run):
    x, (gamma, _, _) = stored(normal("x", 6, 96), "f16"), vectors(96)
    out = run(jk.layer_norm, x, gamma, epsilon=0.5)
    assert out.dtype == F16
    assert_rounded(out, oracles.layer_norm(x, gamma, epsilon=0.5))


@pytest.mark.parametrize("turn", range(len(KINDS)))
@pytest.mark.parametrize("shape", [(9, 200), (2200, 512), (1500, 768), (220, 5120)])
def test_layer_norm_from_each_kind_to_another(run, turn, shape):
    x_kind, out_kind = (KINDS * 2)[turn : turn + 2]
    x, rms = stored(normal("x", *shape), x_kind), bool(turn % 2)
    gamma, beta, _ = vectors(shape[-1], KINDS[turn % 3])
    out = run(jk.layer_norm, x, gamma, beta, rms=rms, out_format=format_of(out_kind, 9))
    assert_rounded(out, oracles.layer_norm(x, gamma, beta, rms=rms))


def test_an_unset_format_follows_the_first_float_argument():
    q, (gamma, _, _) = stored(normal("x", 2, 8), "int8"), vectors(8)
    assert jk.skip_layer_norm(q, stored(normal("skip", 2, 8), "f16"), gamma)[0].dtype == F16
    assert jk.skip_layer_norm(q, None, gamma)[1].dtype == F32


@pytest.mark.parametrize(("codes", "scale"), [((101, 99), 0.1), ((100, -100), 3)])
def test_statistics_are_float32(run, codes, scale):
    x = jk.QArray(np.tile(np.array(codes, np.int8), (2, 384)), scale)
    out = run(jk.layer_norm, x, np.ones(768, F16), out_format=jk.Format(INT8, scale=1 / 32))
    assert_array_equal(out.qvalue, np.tile([32, -32], (2, 384)))


def test_a_large_mean(run):
    x, gamma = stored(10_000 + normal("x", 4, 768), "f32"), np.ones(768, F32)
    assert_rounded(run(jk.layer_norm, x, gamma), oracles.layer_norm(x, gamma))


@pytest.mark.parametrize("value", [3.3, 1000.1])
def test_a_constant_row_gives_beta(run, value):
    gamma, beta, _ = vectors(768)
    out = run(jk.layer_norm, np.full((1, 768), value, F32), gamma, beta, epsilon=1e-12)
    assert_allclose(out[0], beta, atol=1e-3)


def test_nan_stays_in_its_row_and_lengths_skip_rows(run):
    values = normal("x", 2, 6, 64)
    values[0, 1, 5] = values[1, 3:] = np.nan
    x, (gamma, _, _) = stored(values, "bf16"), vectors(64)
    out = run(jk.layer_norm, x, gamma, lengths=np.array([6, 3]))
    clean = np.isfinite(values).all(-1)
    assert np.isnan(exact(out[0, 1])).all()
    assert_rounded(out[clean], oracles.layer_norm(x, gamma)[clean])


def test_padding_does_not_reach_the_weights_gradient():
    x = stored(normal("x", 1, 4, 16), "f32").at[0, 2:].set(np.nan)

    def loss(gamma, x, lengths=None):
        return jk.layer_norm(x, gamma, lengths=lengths)[:, :2].sum()

    gamma = vectors(16)[0]
    assert_allclose(jax.grad(loss)(gamma, x, [2]), jax.grad(loss)(gamma, x[:, :2]), rtol=1e-5)


def test_a_row_alone_and_in_a_batch(run):
    x, (gamma, beta, _) = stored(normal("x", 10_000, 384), "f32"), vectors(384)
    alone, among = run(jk.layer_norm, x[77], gamma, beta), run(jk.layer_norm, x, gamma, beta)[77]
    assert_allclose(alone, among, rtol=0, atol=2 * np.spacing(np.abs(alone).max()))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((9, 200), (8, 40, 32, 128)),
        ((1100, 1024), (128, 32, 256, 8)),
        ((9, 200), (5, None, 24, 50)),
        ((9, 77), (10, 8, None, 16)),
        ((2, 20000), (64, None, 128, None)),
    ],
)
@pytest.mark.parametrize(
    "grids",
    [
        ("int8-asymmetric", "fp8", "int4-asymmetric", "int8"),
        ("int4", "int4-asymmetric", "fp8", "int8-asymmetric-full"),
    ],
)
def test_groups_offsets_and_int4_in_each_role(run, shape, groups, grids):
    of_x, of_skip, of_out, of_residual = map(grouped, grids, groups)
    x, skip = in_groups(normal("x", *shape), of_x), in_groups(normal("skip", *shape), of_skip)
    gamma, beta, _ = vectors(shape[-1], "bf16")
    out, residual = run(
        jk.skip_layer_norm, x, skip, gamma, beta, out_format=of_out, residual_format=of_residual
    )
    total = exact(x) + exact(skip)
    assert_quantized(out, oracles.layer_norm(total, gamma, beta), of_out)
    assert_quantized(residual, total, of_residual)


@pytest.mark.parametrize("width", [96, 33])
def test_premultiply_and_a_static_scale_for_each_channel(run, width):
    x, (gamma, _, _) = stored(normal("x", 5, width), "bf16"), vectors(width)
    factor = np.linspace(0.5, 2, width, dtype=F32)
    by_channel = jk.Format(INT8, group_size=1, scale=factor / 8, premultiply=1 / factor)
    smoothed = jk.Format(INT8, premultiply=factor)
    normed = oracles.layer_norm(x, gamma)
    out, residual = run(
        jk.skip_layer_norm, x, None, gamma, out_format=smoothed, residual_format=by_channel
    )
    assert_rounded(out, normed * factor)
    assert_rounded(residual, exact(x) / factor)
    assert_rounded(run(jk.layer_norm, x, gamma, out_format=by_channel), normed / factor)


def all_int8(run, x, skip, gamma, beta, steps, interleaved, **options):
    """TensorRT's op on row-major operands, which take either layout on the way."""
    there, back = (jk.interop.interleave, jk.interop.deinterleave)
    if not interleaved:
        there = back = lambda q: q
    results = run(
        jk.skip_layer_norm,
        there(x),
        skip and there(skip),
        gamma,
        beta,
        out_format=jk.Format(INT8, scale=steps[0]),
        residual_format=jk.Format(INT8, scale=steps[1]),
        interleaved=interleaved,
        **options,
    )
    return [back(q) for q in results]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 32),
        (2, 3, 5, 96),
        (128, 768),
        (0, 64),
        (1501, 768),
        (35001, 32),
        (4097, 384),
        (301, 4096),
        (211, 5120),
        (67, 16384),
        (3, 20000),
    ],
)
@pytest.mark.parametrize(("interleaved", "biased"), [(False, False), (True, False), (True, True)])
def test_all_int8(run, shape, interleaved, biased):
    x, skip = (stored(normal(name, *shape), "int8-static") for name in ("x", "skip"))
    gamma, beta, bias = vectors(shape[-1], KINDS[shape[-2] % 3])
    bias = bias if biased else None
    out, residual = all_int8(run, x, skip, gamma, beta, (0.06, 0.08), interleaved, bias=bias)
    total = exact(x) + exact(skip) + (exact(bias) if biased else 0)
    assert_rounded(out, oracles.layer_norm(total, gamma, beta))
    assert_rounded(residual, total)


@pytest.mark.parametrize(
    ("codes", "scale"), [((101, 99), 0.1), ((100, -100), 3), ((-127, -128), 1)]
)
@pytest.mark.parametrize("width", [768, 32768])
def test_all_int8_statistics_lose_nothing(run, codes, scale, width):
    x = jk.QArray(np.tile(np.array(codes, np.int8), (2, width // 2)), scale)
    skip = jk.QArray(np.zeros(x.shape, np.int8), 1)
    out, _ = all_int8(run, x, skip, np.ones(width, F16), None, (1 / 32, 3), True)
    assert_array_equal(out.qvalue, np.tile([32, -32], (2, width // 2)))


@pytest.mark.parametrize("epsilon", [0, 1e-12])
def test_a_constant_int8_row_gives_beta(run, epsilon):
    x, skip = (jk.QArray(np.full((2, 1056), code, INT8), 0.37 * code) for code in (101, 77))
    gamma, beta, _ = vectors(1056)
    out, _ = all_int8(run, x, skip, gamma, beta, (0.005, 50), False, epsilon=epsilon)
    assert_rounded(out, np.tile(exact(beta), (2, 1)))
    out = run(jk.layer_norm, x, gamma, beta, epsilon=epsilon)
    assert_rounded(out, np.tile(exact(beta), (2, 1)))


def test_interleaved_takes_the_other_options(run):
    x, (gamma, _, _) = stored(normal("x", 2, 7, 64), "int8-static"), vectors(64)
    lengths = np.array([7, 3])
    options = {"rms": True, "post_norm": True, "lengths": lengths}
    real = np.arange(7) < lengths[:, None]
    for q in all_int8(run, x, None, gamma, None, (0.04, 0.07), True, **options):
        got = jk.QArray(q.qvalue[real], q.scale[0])
        assert_rounded(got, oracles.layer_norm(x, gamma, rms=True)[real])


def test_interleaved_takes_the_scale_of_an_interleaved_array(run):
    x = stored(normal("x", 5, 64), "int8-static")
    scale = jk.interop.interleave(x).scale
    _, total = all_int8(run, x, None, np.ones(64, F32), None, (scale, scale), True)
    assert_array_equal(total.qvalue, x.qvalue)


def test_interleaved_under_vmap_with_a_scale_for_each_example(run):
    codes, scales = stored(normal("x", 3, 5, 64), "int8-static").qvalue, np.float32([1, 2, 3]) / 64
    gamma = vectors(64)[0]

    def mapped(implementation):
        def call(f, *args, **kwargs):
            return f(*args, **kwargs, implementation=implementation)

        def total(codes, scale):
            return all_int8(call, jk.QArray(codes, scale), None, gamma, None, (1, 0.05), True)[1]

        return jax.vmap(total)(codes, scales)

    assert_rounded(run(mapped), exact(codes) * scales[:, None, None])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"x": np.ones((2, 3, 32), F32)}, "x must be an int8 QArray"),
        ({"x": jk.QArray(np.ones((3, 64), INT8), 1)}, r"x must be \[width / 32"),
        ({"skip": jk.QArray(np.ones((2, 3, 32), INT8), np.ones((3, 1)))}, "skip must .* one scale"),
        ({"gamma": np.ones(32, F32)}, r"gamma must have shape \(64,\)"),
        ({"out_format": INT8}, "out_format must be Format"),
        ({"residual_format": None}, "residual_format must be Format"),
    ],
)
def test_interleaved_needs_static_int8(wrong, message):
    fmt = jk.Format(INT8, scale=1)
    right = {"x": jk.QArray(np.ones((2, 3, 32), INT8), 1), "skip": None, "gamma": np.ones(64, F32)}
    right |= {"out_format": fmt, "residual_format": fmt}
    with pytest.raises((TypeError, ValueError), match=message):
        jk.skip_layer_norm(**right | wrong, interleaved=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_agrees_with_tensorrt(run, interleaved):
    x, skip, out, total = (
        jk.interop.deinterleave(recorded()[f"norm_1024.{name}"])
        for name in ("x", "skip", "out", "sum")
    )
    gamma, beta, steps = (recorded()[f"norm_1024.{name}"] for name in ("gamma", "beta", "scales"))
    x, skip = jk.QArray(x, steps[0]), jk.QArray(skip, steps[1])
    got = all_int8(run, x, skip, gamma, beta, steps[2:], interleaved)
    for ours, theirs in zip(got, (out, total), strict=True):
        assert np.abs(exact(ours.qvalue) - theirs).max() <= 1
