import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.oracles import F32, exact, format_of, normal, relative_error, stored


def operands(kind, heads=4, dim=32, length=75):
    x = stored(normal("x", 3, length, 96), kind)
    weight = stored(normal("weight", 3 * heads * dim, 96, deviation=0.1), kind)
    return x, weight, stored(normal("bias", 3 * heads * dim, deviation=0.3), "f32")


@pytest.mark.parametrize(
    ("kind", "dim", "out", "tolerance"),
    [
        ("bf16", 32, "bf16", 0.006),
        ("f16", 128, "f16", 0.001),
        ("f32", 64, "f32", 2e-6),
        ("bf16", 26, "int8", 0.012),
        ("int8", 64, "int8", 0.012),
        ("fp8-static", 64, "fp8-static", 0.035),
        ("fp8", 32, "f32", 0.006),
    ],
)
def test_against_float64(run, kind, dim, out, tolerance):
    x, weight, bias = operands(kind, dim=dim)
    bias_qk = stored(normal("bias_qk", 3, 1, 1, 75), "bf16")
    got = run(
        jk.multihead_attention, x, weight, bias, bias_qk, num_heads=4, out_format=format_of(out)
    )
    expected = oracles.multihead_attention(x, weight, bias, 4, bias=bias_qk)
    assert relative_error(got, expected) < tolerance
    if out == "int8":
        assert got.scale.shape == (3, 75, 1)


def test_lengths_zero_the_padding_and_keep_its_nan_out(run):
    x, weight, bias = operands("bf16", length=200)
    lengths = np.array([200, 9, 0])
    real = np.arange(200) < lengths[:, None]
    dirty = x.at[~real].set(np.nan)
    got = run(
        jk.multihead_attention, dirty, weight, bias, num_heads=4, lengths=lengths, is_causal=True
    )
    allowed = real[:, None, :, None] & np.tri(200, dtype=bool)
    assert (
        relative_error(got, oracles.multihead_attention(x, weight, bias, 4, allowed=allowed))
        < 0.006
    )
    assert not exact(got)[~real].any()


def test_paddles_layout(run):
    x, weight, bias = operands("bf16")
    paddle = weight.T.reshape(96, 3, -1), bias.reshape(3, -1)
    assert_array_equal(
        exact(run(jk.multihead_attention, x, *paddle, num_heads=4)),
        exact(run(jk.multihead_attention, x, weight, bias, num_heads=4)),
    )


@pytest.mark.parametrize("kind", ["f32", "f16"])
@pytest.mark.parametrize("spans", list(itertools.product([False, True], repeat=4)))
def test_paddles_op_with_every_shape_of_bias_qk(run, kind, spans):
    x, weight, bias = operands(kind, heads=3, length=3)  # No axis can be told by its size.
    bias_qk = stored(normal("bias_qk", *(3 if span else 1 for span in spans)), kind)
    paddle = weight.T.reshape(96, 3, -1), bias.reshape(3, -1)
    got = run(jk.multihead_attention, x, *paddle, bias_qk, num_heads=3, scale=0.2)
    expected = oracles.multihead_attention(x, weight, bias, 3, bias=bias_qk, scale=0.2)
    assert got.dtype == x.dtype
    assert relative_error(got, expected) < (2e-6 if kind == "f32" else 0.001)


@pytest.mark.parametrize("kind", ["int8", "int8-static"])
def test_paddles_layout_quantized(kind):
    x, weight = stored(normal("x", 2, 9, 32), "f32"), stored(normal("w", 32, 3, 16) / 6, kind)
    expected = oracles.multihead_attention(x, exact(weight).reshape(32, 48).T, None, 2)
    got = jk.multihead_attention(x, weight, num_heads=2)
    assert got.dtype == F32 and relative_error(got, expected) < 1e-5
