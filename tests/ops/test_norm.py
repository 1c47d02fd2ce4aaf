from pathlib import Path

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
    assert_rounded,
    exact,
    format_of,
    normal,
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
@pytest.mark.parametrize("rms", [False, True])
def test_each_kind_in_each_role(run, turn, rms):
    x_kind, skip_kind, out_kind, residual_kind = (KINDS * 2)[turn : turn + 4]
    x, skip = stored(normal("x", 9, 200), x_kind), stored(normal("skip", 9, 200), skip_kind)
    gamma, beta, _ = vectors(200, KINDS[turn % 3])
    out, residual = run(
        jk.skip_layer_norm,
        x,
        skip,
        gamma,
        beta,
        rms=rms,
        out_format=format_of(out_kind),
        residual_format=format_of(residual_kind),
    )
    total = exact(x) + exact(skip)
    assert_rounded(out, oracles.layer_norm(total, gamma, beta, rms=rms))
    assert_rounded(residual, total)


def test_layer_norm(run):
    x, (gamma, _, _) = stored(normal("x", 6, 96), "f16"), vectors(96)
    out = run(jk.layer_norm, x, gamma, epsilon=0.5)
    assert out.dtype == F16
    assert_rounded(out, oracles.layer_norm(x, gamma, epsilon=0.5))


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


def test_agrees_with_tensorrt(run):
    recorded = np.load(Path(__file__).with_name("original_kernels.npz"))
    x, skip, out, total = (
        recorded[f"norm_1024.{name}"].swapaxes(0, 1).reshape(-1, 1024)
        for name in ("x", "skip", "out", "sum")
    )
    steps = recorded["norm_1024.scales"]
    got = run(
        jk.skip_layer_norm,
        jk.QArray(x, steps[0]),
        jk.QArray(skip, steps[1]),
        recorded["norm_1024.gamma"],
        recorded["norm_1024.beta"],
        out_format=jk.Format(INT8, scale=steps[2]),
        residual_format=jk.Format(INT8, scale=steps[3]),
    )
    for ours, theirs in zip(got, (out, total), strict=True):
        assert np.abs(exact(ours.qvalue) - theirs).max() <= 1
