"""`multihead_attention` as one kernel."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.ops import attention_plan
from tests import oracles
from tests.ops import matmuls
from tests.ops.attention_paths import run_on
from tests.oracles import F32, exact, format_of, normal, relative_error, stored

WIDTH = 128
TOLERANCE = 0.006  # Q, K, V, the weights and the result are each rounded to bfloat16.


@pytest.fixture(params=["fused", "fused-pairs"])
def attend(request, monkeypatch):
    run = run_on(request, monkeypatch, request.param)

    def can_fuse(*args, usual=attention_plan.can_fuse):
        assert usual(*args)
        return True

    monkeypatch.setattr(attention_plan, "can_fuse", can_fuse)
    return lambda *args, heads=2, **options: run(
        jk.multihead_attention, *args, num_heads=heads, fast_accumulation=True, **options
    )


def operands(batch, length, kind="bf16"):
    return matmuls.operands(kind, (batch, length), 200, 3 * WIDTH)


@pytest.mark.parametrize("kind", matmuls.INPUTS)
@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize(("batch", "length"), [(3, 128), (1, 1), (41, 7), (7, 63), (300, 65)])
def test_against_float64(attend, kind, heads, batch, length):
    inputs = operands(batch, length, kind)
    bias = stored(normal("bias_qk", batch, heads, 1, length), "f32")
    expected = oracles.multihead_attention(*inputs, heads, bias=bias)
    out = attend(*inputs, bias, heads=heads)
    assert relative_error(out, expected) < (TOLERANCE / 8 if kind == "f16" else TOLERANCE)


@pytest.mark.parametrize(
    ("out", "tolerance"), [("f32", 0.006), ("int8", 0.012), ("fp8-static", 0.035)]
)
@pytest.mark.parametrize("heads", [2, 4])
def test_out_formats(attend, out, tolerance, heads):
    inputs = operands(5, 50)
    got = attend(*inputs, heads=heads, out_format=format_of(out))
    assert relative_error(got, oracles.multihead_attention(*inputs, heads)) < tolerance


@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("length", [40, 128])
def test_everything_at_once(attend, heads, length):
    inputs = operands(5, length)
    lengths, places = np.array([length, 9, 0, -5, 1000]), np.arange(length)
    runs = np.cumsum(normal("starts", 5, length) > 1.5, axis=1)
    mask = normal("mask", 5, 1, 1, length) > -1
    options = {"lengths": lengths, "segment_ids": runs % 2, "is_causal": True, "scale": -0.1}
    out = attend(*inputs, heads=heads, mask=mask, **options)
    real = places < lengths[:, None]
    allowed = (runs[:, :, None] == runs[:, None]) & real[:, :, None] & np.tri(length, dtype=bool)
    expected = oracles.multihead_attention(
        *inputs, heads, allowed=allowed[:, None] & mask, scale=-0.1
    )
    assert relative_error(out, expected) < TOLERANCE
    assert not exact(out)[~expected.any(-1)].any()


@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("dirt", [np.nan, 1e30])
def test_other_sequences_segments_and_padding_change_no_bit(attend, heads, dirt):
    x, *site = operands(5, 40)
    ids, lengths = np.tile(np.arange(40) // 15, (5, 1)), np.full(5, 36)
    clean = (ids != 1) & (np.arange(40) < 36) & (np.arange(5) != 1)[:, None]
    before, after = (
        exact(attend(each, *site, heads=heads, lengths=lengths, segment_ids=ids))
        for each in (x, jnp.where(clean[..., None], x, x * dirt))
    )
    assert_array_equal(after[clean], before[clean])
    assert not after[:, 36:].any()
    assert np.isfinite(dirt) or np.isnan(after[:, 15:30]).all()


@pytest.mark.parametrize("low", [np.finfo(F32).min, -10_000, -np.inf])
def test_only_minus_infinity_hides_a_key(attend, low):
    inputs = operands(2, 60)
    bias = np.zeros((2, 1, 1, 60), F32)
    bias[0, ..., 50:] = bias[1] = low
    expected = oracles.multihead_attention(*inputs, 2, bias=bias)
    assert relative_error(attend(*inputs, bias), expected) < TOLERANCE
