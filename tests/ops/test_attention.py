import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.oracles import (
    BF16,
    F16,
    F32,
    KINDS,
    ROUNDING,
    assert_rounded,
    exact,
    format_of,
    normal,
    stored,
)


def qkv(batch=2, queries=70, keys=None, heads=3, dim=32, kind="bf16", key_heads=None):
    key_shape = (batch, queries if keys is None else keys, key_heads or heads, dim)
    query = stored(normal("q", batch, queries, heads, dim), kind)
    return query, stored(normal("k", *key_shape), kind), stored(normal("v", *key_shape), kind)


def check(out, query, key, value, roundings=1, dtype=None, **options):
    """Each weight is rounded to 16 bits, so the result may move by that share of sum |weight v|."""
    reach = oracles.attention(query, key, np.abs(exact(value)), **options)
    slack = roundings * ROUNDING[np.dtype(dtype or value.dtype)][0] * reach + 1e-5
    assert_rounded(out, oracles.attention(query, key, value, **options), slack)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "kind"),
    [
        (1, 1, 32, "bf16"),
        (63, 63, 64, "f16"),
        (65, 65, 128, "bf16"),
        (129, 129, 32, "f16"),
        (192, 192, 64, "bf16"),
        (1025, 1025, 64, "bf16"),
        (520, 520, 32, "bf16"),
        (300, 77, 128, "f16"),
        (5, 600, 80, "bf16"),
        (40, 40, 8, "bf16"),
        (4, 0, 32, "bf16"),
        (0, 4, 32, "bf16"),
    ],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_shapes(run, queries, keys, dim, kind, is_causal):
    inputs = qkv(2, queries, keys, 2, dim, kind)
    out = run(jk.dot_product_attention, *inputs, is_causal=is_causal)
    assert out.dtype == inputs[0].dtype
    check(out, *inputs, allowed=np.tri(queries, keys, dtype=bool) if is_causal else True)


SCORE_SHAPES = [
    (9, 1, 1, 9),
    (1, 1, 9, 9),
    (9, 1, 9, 9),
    (1, 3, 9, 9),
    (1, 3, 1, 9),
    (9, 9),
    (9, 3, 9, 1),
]


@pytest.mark.parametrize("shape", SCORE_SHAPES)
def test_bias_and_mask_broadcast_by_shape(run, shape):
    inputs = qkv(batch=9, queries=9)
    bias, mask = stored(normal("bias", *shape), "f32"), normal("mask", *shape) > -0.5
    check(run(jk.dot_product_attention, *inputs, bias), *inputs, bias=bias)
    check(run(jk.dot_product_attention, *inputs, mask=mask), *inputs, allowed=mask)


@pytest.mark.parametrize(("dim", "bias_kind"), [(32, "bf16"), (64, "f16"), (128, "f32")])
@pytest.mark.parametrize("pairwise", ["bias", "mask", "neither"])
def test_everything_at_once(run, dim, bias_kind, pairwise):
    inputs = qkv(3, 150, 700, heads=4, dim=dim, key_heads=2)
    bias = stored(normal("bias", 1, 4, 150 if pairwise == "bias" else 1, 700), bias_kind)
    mask = normal("mask", 3, 1, 150 if pairwise == "mask" else 1, 700) > -1
    query_lengths, key_lengths = np.array([150, 66, 140]), np.array([700, 650, 20])
    out = run(
        jk.dot_product_attention,
        *inputs,
        bias,
        mask,
        scale=-0.1,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=(30, 600),
    )
    q, k = np.arange(150)[:, None], np.arange(700)
    allowed = mask & (k >= q - 30) & (k <= q + 600)
    allowed &= (q < query_lengths.reshape(3, 1, 1, 1)) & (k < key_lengths.reshape(3, 1, 1, 1))
    check(out, *inputs, bias=bias, allowed=allowed, scale=-0.1)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_query_with_no_key_gives_zeros(run, rows):
    inputs = qkv()
    hidden = np.zeros((1, 1, rows, 70), bool)
    assert not exact(run(jk.dot_product_attention, *inputs, mask=hidden)).any()
    bias = np.full(hidden.shape, -np.inf, F32)
    assert not exact(run(jk.dot_product_attention, *inputs, bias)).any()


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("low", [np.finfo(F32).min, -10_000])
def test_a_very_negative_bias_does_not_hide_a_key(run, low, rows):
    query, key, value = qkv()
    bias = np.zeros((2, 1, rows, 70), F32)
    bias[0, ..., 50:] = bias[1] = low
    out = run(jk.dot_product_attention, query, key, value, bias)
    check(out, query, key, value, bias=bias, roundings=2)


@pytest.mark.parametrize("length", [70, 300])
def test_nan_beyond_the_lengths_has_no_effect(run, length):
    lengths = np.array([37, 0, -5, 1000])
    real = np.arange(length) < lengths[:, None]
    inputs = qkv(batch=4, queries=length)
    dirty = [jnp.where(real[..., None, None], x, np.nan) for x in inputs]
    out = run(
        jk.dot_product_attention, *dirty, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    check(out, *inputs, allowed=real[:, None, :, None] & real[:, None, None, :])


def test_nan_in_a_real_token_shows(run):
    query, key, value = qkv()
    value = value.at[0, 3, 1, 0].set(np.nan)
    out = run(jk.dot_product_attention, query, key, value, key_value_seq_lengths=[9, 9])
    assert_array_equal(np.isnan(exact(out)).any((1, 3)), [[False, True, False], [False] * 3])


def test_segments_keep_nan_out_of_results_and_gradients():
    inputs = qkv(batch=1, queries=9, kind="f32")
    ids = np.array([[4, 4, 4, 7, 7, 4, 4, 4, 4]])
    dirty = [x.at[:, 3:].set(np.nan) for x in inputs]

    def first_run(inputs, ids=None):
        return jnp.sin(jk.dot_product_attention(*inputs, segment_ids=ids)[:, :3]).sum()

    alone = jax.value_and_grad(first_run)([x[:, :3] for x in inputs])
    packed = jax.value_and_grad(first_run)(dirty, ids)
    assert_allclose(packed[0], alone[0], rtol=1e-5)
    for got, expected in zip(packed[1], alone[1], strict=True):
        assert_allclose(got[:, :3], expected, atol=1e-5)


def test_gradients_are_finite_without_keys():
    def loss(inputs):
        return jk.dot_product_attention(*inputs, key_value_seq_lengths=[0, 5]).astype(F32).sum()

    assert all(np.isfinite(exact(g)).all() for g in jax.grad(loss)(qkv()))


def test_large_float16_scores(run):
    query = np.full((1, 70, 1, 64), 86, F16)
    value = qkv(1, 70, heads=1, dim=64, kind="f16")[2]
    check(run(jk.dot_product_attention, query, query, value), query, query, value)


@pytest.mark.parametrize("kind", KINDS)
def test_out_formats(run, kind):
    inputs = qkv(dim=64)
    out = run(jk.dot_product_attention, *inputs, out_format=format_of(kind))
    check(out, *inputs, roundings=2 if kind in ("int8", "fp8") else 1)


@pytest.mark.parametrize("kind", ["int8", "fp8-static"])
def test_quantized_inputs(run, kind):
    inputs = qkv(kind=kind)
    out = run(jk.dot_product_attention, *inputs)
    assert out.dtype == BF16
    check(out, *inputs, roundings=4, dtype=BF16)  # The kernel rounds Q, K and V too.


def test_return_residual(run):
    inputs = qkv(kind="f16")
    _, got = run(jk.dot_product_attention, *inputs, is_causal=True, return_residual=True)
    scores = np.einsum("bqhd,bkhd->bqhk", exact(inputs[0]), exact(inputs[1])) / 32**0.5
    assert got.dtype == F16
    assert_rounded(got, np.log((np.exp(scores) * np.tri(70)[:, None]).sum(-1)))


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_any_leading_dimensions(run, leading):
    inputs = [stored(normal(name, *leading, 20, 2, 32), "bf16") for name in "qkv"]
    bias = stored(normal("bias", *leading[1:], 1, 1, 20), "f32")
    check(run(jk.dot_product_attention, *inputs, bias), *inputs, bias=bias)


@pytest.mark.parametrize(("dim", "kind"), [(26, "bf16"), (256, "f16"), (64, "f32")])
def test_shapes_without_a_kernel(dim, kind):
    inputs = qkv(dim=dim, kind=kind)
    check(jk.dot_product_attention(*inputs), *inputs)


def test_matches_jax_nn():
    inputs = qkv(queries=20, keys=30, heads=4, key_heads=2, kind="f32")
    options = {"is_causal": True, "local_window_size": 5, "query_seq_lengths": np.int32([20, 7])}
    expected = jax.nn.dot_product_attention(*inputs, **options)
    assert_allclose(jk.dot_product_attention(*inputs, **options), expected, atol=1e-5)


def test_a_traced_scale(run):
    def f(inputs, scale, implementation):
        return jk.dot_product_attention(*inputs, scale=scale, implementation=implementation)

    inputs = qkv()
    check(run(jax.jit(f, static_argnames="implementation"), inputs, 0.3), *inputs, scale=0.3)


def test_one_sequence_takes_options_with_a_batch_of_one():
    inputs = [x[0] for x in qkv(queries=5, kind="f32")]
    options = {
        "bias": normal("bias", 1, 3, 5, 5).astype(F32),
        "key_value_seq_lengths": np.int32([3]),
    }
    expected = jax.nn.dot_product_attention(*inputs, **options)
    assert_allclose(jk.dot_product_attention(*inputs, **options), expected, atol=1e-5)


@pytest.mark.parametrize(
    "ids", [np.uint32([[3e9, 3e9, 4e9, 4e9]]), np.int64([[2**40, 2**40, 2**41, 2**41]])]
)
def test_wide_segment_ids_stay_distinct(ids):
    inputs = qkv(batch=1, queries=4, kind="f32")
    out = jk.dot_product_attention(*inputs, segment_ids=ids)
    check(out, *inputs, allowed=ids[0, :, None] == ids[0])


def test_a_nan_cotangent_of_padding_reaches_nothing():
    lengths = {"query_seq_lengths": [2], "key_value_seq_lengths": [2]}
    inputs = qkv(batch=1, queries=4, kind="f32")
    out, pullback = jax.vjp(lambda *x: jk.dot_product_attention(*x, **lengths), *inputs)
    assert np.isfinite(pullback(out.at[:, 2:].set(np.nan))).all()
