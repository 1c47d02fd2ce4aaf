import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.ops.attention_paths import check, qkv, run_on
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


@pytest.fixture(params=["xla", "portable", "hopper", "hopper-parts"])
def run(request, monkeypatch):
    return run_on(request, monkeypatch, request.param)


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
        (7, 7, 80, "bf16"),
        (31, 20, 64, "f16"),
        (70, 70, 26, "bf16"),
        (70, 150, 256, "f16"),
        (33, 33, 136, "bf16"),
        (200, 200, 80, "f16"),
        (1, 1, 8, "f32"),
        (65, 63, 26, "f32"),
        (129, 192, 64, "f32"),
        (1025, 1025, 32, "f32"),
        (70, 300, 80, "f32"),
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


@pytest.mark.parametrize(
    ("dim", "bias_kind"), [(32, "bf16"), (64, "f16"), (64, "f32"), (128, "f32"), (256, "f32")]
)
@pytest.mark.parametrize("pairwise", ["bias", "mask", "bias and mask", "neither"])
def test_everything_at_once(run, dim, bias_kind, pairwise):
    inputs = qkv(3, 150, 700, heads=4, dim=dim, key_heads=2)
    bias = stored(normal("bias", 1, 4, 150 if "bias" in pairwise else 1, 700), bias_kind)
    mask = normal("mask", 3, 1, 150 if "mask" in pairwise else 1, 700) > -1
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


@pytest.mark.parametrize(("dim", "kind"), [(32, "f16"), (64, "bf16"), (80, "bf16")])
@pytest.mark.parametrize("shape", [(1, 1, 197, 197), (2, 3, 197, 197), (2, 1, 1, 197)])
def test_a_bias_in_the_dtype_of_the_inputs(run, dim, kind, shape):
    inputs = qkv(queries=197, dim=dim, kind=kind)
    bias = np.where(normal("hidden", *shape) > 1, -np.inf, 3 * normal("bias", *shape))
    bias = bias.astype(inputs[0].dtype)
    check(run(jk.dot_product_attention, *inputs, bias), *inputs, bias=bias)


def test_a_padding_mask_with_holes(run):
    inputs = qkv(batch=4, queries=300)
    mask = (np.arange(300) < np.array([[300], [130], [1], [0]])) & (normal("holes", 4, 300) > -1)
    mask[0, :200] = False
    mask, lengths = mask[:, None, None], np.array([250, 300, 300, 300])
    out = run(jk.dot_product_attention, *inputs, mask=mask, key_value_seq_lengths=lengths)
    check(out, *inputs, allowed=mask & (np.arange(300) < lengths.reshape(4, 1, 1, 1)))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("length", [50, 120, 330])
def test_many_ragged_sequences(run, length, dim):
    """Each block of a persistent kernel takes several, and goes round its rings."""
    batch = 8000 // length
    inputs = qkv(batch, length, heads=6, key_heads=1, dim=dim)
    lengths = np.random.default_rng(0).integers(0, length + 1, (2, batch))
    real_queries, real_keys = np.arange(length) < lengths[..., None]
    out = run(
        jk.dot_product_attention,
        *inputs,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
    )
    check(out, *inputs, allowed=real_queries[:, None, :, None] & real_keys[:, None, None])


@pytest.mark.parametrize("window", [(0, 0), (5, 0), (70, 200), (300, 1)])
@pytest.mark.parametrize("dim", [32, 128])
def test_windows(run, window, dim):
    inputs = qkv(1, 700, 600, heads=2, dim=dim)
    ahead = np.arange(600) - np.arange(700)[:, None]
    out = run(jk.dot_product_attention, *inputs, local_window_size=window)
    check(out, *inputs, allowed=(ahead >= -window[0]) & (ahead <= window[1]))


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (6, 2), (80, 1)])
@pytest.mark.parametrize("bias_heads", [False, True])
@pytest.mark.parametrize("path", ["xla", "portable", "portable-parts", "hopper", "hopper-parts"])
def test_one_query(request, monkeypatch, path, heads, key_heads, bias_heads):
    run = run_on(request, monkeypatch, path)
    inputs = qkv(2, 1, 1500, heads, 64, key_heads=key_heads)
    bias = stored(normal("bias", 2, heads if bias_heads else 1, 1, 1500), "f32")
    lengths = np.array([1500, 90])
    out, got = run(
        jk.dot_product_attention, *inputs, bias, key_value_seq_lengths=lengths, return_residual=True
    )
    options = {"bias": bias, "allowed": np.arange(1500) < lengths.reshape(2, 1, 1, 1)}
    check(out, *inputs, **options)
    assert_rounded(
        got, oracles.logsumexp(*inputs[:2], **options), slack=ROUNDING[np.dtype(BF16)][0]
    )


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


@pytest.mark.parametrize(("length", "kind"), [(70, "bf16"), (300, "bf16"), (150, "f32")])
def test_nan_beyond_the_lengths_has_no_effect(run, length, kind):
    lengths = np.array([37, 0, -5, 1000])
    real = np.arange(length) < lengths[:, None]
    inputs = qkv(batch=4, queries=length, kind=kind)
    dirty = [jnp.where(real[..., None, None], x, np.nan) for x in inputs]
    out = run(
        jk.dot_product_attention, *dirty, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    check(out, *inputs, allowed=real[:, None, :, None] & real[:, None, None, :])


@pytest.mark.parametrize("kind", ["bf16", "f32"])
def test_nan_in_a_real_token_shows(run, kind):
    query, key, value = qkv(kind=kind)
    value = value.at[0, 3, 1, 0].set(np.nan)
    out = run(jk.dot_product_attention, query, key, value, key_value_seq_lengths=[9, 9])
    assert_array_equal(np.isnan(exact(out)).any((1, 3)), [[False, True, False], [False] * 3])


SEGMENTS = np.repeat([4, 7, 4, 4, 9, 1, 7, 0], [3, 70, 1, 20, 1, 290, 64, 51])
RUNS = np.cumsum(np.diff(SEGMENTS, prepend=4) != 0)


@pytest.mark.parametrize(("dim", "kind"), [(32, "f16"), (64, "bf16"), (128, "bf16"), (64, "f32")])
@pytest.mark.parametrize("extra", ["nothing", "causal", "bias"])
def test_segments(run, dim, kind, extra):
    inputs = qkv(queries=500, heads=2, dim=dim, kind=kind)
    runs, lengths = np.stack([RUNS, RUNS[::-1]]), np.array([500, 400])
    bias = stored(normal("bias", 500, 500), "bf16") if extra == "bias" else None
    out = run(
        jk.dot_product_attention,
        *inputs,
        bias,
        segment_ids=np.stack([SEGMENTS, SEGMENTS[::-1]]),
        key_value_seq_lengths=lengths,
        is_causal=extra == "causal",
    )
    allowed = (runs[:, :, None] == runs[:, None]) & (np.arange(500) < lengths[:, None, None])
    allowed &= np.tri(500, dtype=bool) | (extra != "causal")
    check(out, *inputs, bias=0 if bias is None else bias, allowed=allowed[:, None])


@pytest.mark.parametrize(("dim", "kind"), [(32, "f16"), (64, "bf16"), (128, "bf16"), (64, "f32")])
@pytest.mark.parametrize("dirt", [np.nan, np.inf, 300.0])
def test_other_segments_and_padding_change_no_bit(run, dim, kind, dirt):
    inputs = qkv(1, 500, heads=2, dim=dim, kind=kind)
    clean = (RUNS % 2 == 0) & (np.arange(500) < 470)

    def attend(inputs):
        lengths = {"query_seq_lengths": [470], "key_value_seq_lengths": [470]}
        return exact(run(jk.dot_product_attention, *inputs, segment_ids=SEGMENTS[None], **lengths))

    out = attend([jnp.where(clean[:, None, None], x, x * dirt) for x in inputs])
    assert_array_equal(out[:, clean], attend(inputs)[:, clean])
    assert not out[:, 470:].any()


def test_nan_shows_in_its_own_segment(run):
    query, key, value = qkv(1, 500, heads=1)
    value = value.at[0, 80, 0, 5].set(np.nan)
    out = run(jk.dot_product_attention, query, key, value, segment_ids=SEGMENTS[None])
    assert_array_equal(np.isnan(exact(out)).any((0, 2, 3)), RUNS[80] == RUNS)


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


def test_a_mask_with_all_scores_near_minus_100(run):
    _, key, value = qkv(queries=192, dim=64)
    query, key = jnp.full_like(key, -3.5), 3.5 + key / 8
    mask = normal("mask", 2, 1, 1, 192) > 0
    check(
        run(jk.dot_product_attention, query, key, value, mask=mask), query, key, value, allowed=mask
    )


@pytest.mark.parametrize("kind", ["bf16", "f16"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("rise", [3.0, 40.0, 3000.0])
def test_scores_that_rise_from_tile_to_tile(run, kind, dim, rise):
    query, key, value = qkv(1, 70, 900, heads=2, dim=dim, kind=kind)
    # In eighths, so that even the largest scores add up exactly in float32, in any order.
    query, key = (jnp.round(8 * x) / 8 for x in (query, key))
    query = query.at[..., 0].set(stored(int(dim**0.5) * (np.arange(70) % 3 - 1)[:, None], kind))
    key = key.at[..., 0].set(stored(rise * np.linspace(-1, 1, 900)[:, None], kind))
    check(run(jk.dot_product_attention, query, key, value), query, key, value, roundings=2)


def test_enormous_scores(run):
    query, key, value = qkv(queries=200, dim=64)
    query, key = query * 2.0**40, key * 2.0**40
    check(run(jk.dot_product_attention, query, key, value), query, key, value)


@pytest.mark.parametrize("kind", ["bf16", "f16"])
@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("own_score", [0, 8, 16, 25])
def test_the_error_is_within_twice_that_of_jax_nn(run, kind, dim, own_score):
    """With a high score for its own key, a query's result is nearly one value, without rounding."""
    query, key, value = qkv(1, 400, heads=2, dim=dim, kind=kind)
    query = (query + own_score / dim**0.5 * key).astype(key.dtype)
    expected = oracles.attention(query, key, value)
    with jax.default_matmul_precision(None):
        theirs = oracles.relative_error(jax.nn.dot_product_attention(query, key, value), expected)
    ours = oracles.relative_error(run(jk.dot_product_attention, query, key, value), expected)
    assert ours <= 2 * theirs


def test_large_float16_scores(run):
    query = np.full((1, 70, 1, 64), 86, F16)
    value = qkv(1, 70, heads=1, dim=64, kind="f16")[2]
    check(run(jk.dot_product_attention, query, query, value), query, query, value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [64, 26])
def test_out_formats(run, kind, dim):
    inputs = qkv(dim=dim)
    out = run(jk.dot_product_attention, *inputs, out_format=format_of(kind))
    check(out, *inputs, roundings=2 if kind in ("int8", "fp8") else 1)


@pytest.mark.parametrize("kind", ["int8", "fp8-static"])
def test_quantized_inputs(run, kind):
    inputs = qkv(kind=kind)
    out = run(jk.dot_product_attention, *inputs)
    assert out.dtype == BF16
    check(out, *inputs, roundings=4, dtype=BF16)  # The kernel rounds Q, K and V too.


def test_an_offset_does_not_swamp_the_steps_of_an_input(run):
    query, key, value = qkv(queries=16)
    value = oracles.in_groups(100 + exact(value) / 8, oracles.grouped("int8-asymmetric"))
    out = run(jk.dot_product_attention, query, key, value, out_format=F32)
    assert_rounded(out, oracles.attention(query, key, value), slack=1e-4)


def test_return_residual(run):
    inputs = qkv(kind="f16")
    _, got = run(jk.dot_product_attention, *inputs, is_causal=True, return_residual=True)
    assert got.dtype == F16
    assert_rounded(got, oracles.logsumexp(*inputs[:2], allowed=np.tri(70, dtype=bool)))


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_any_leading_dimensions(run, leading):
    inputs = [stored(normal(name, *leading, 20, 2, 32), "bf16") for name in "qkv"]
    bias = stored(normal("bias", *leading[1:], 1, 1, 20), "f32")
    check(run(jk.dot_product_attention, *inputs, bias), *inputs, bias=bias)


def test_a_head_too_wide_for_the_kernel():
    inputs = qkv(dim=256, kind="f32")
    check(jk.dot_product_attention(*inputs), *inputs)


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("bias_rows", [1, 200])
def test_float32_follows_the_matmul_precision(run, dim, bias_rows):
    inputs = qkv(2, 200, 600, heads=4, dim=dim, kind="f32", key_heads=2)
    bias, lengths = stored(normal("bias", 2, 1, bias_rows, 600), "f32"), np.array([600, 77])
    allowed = np.arange(600) < lengths.reshape(2, 1, 1, 1)
    expected = oracles.attention(*inputs, bias=bias, allowed=allowed)
    # TF32 has 11 bits. Cutting the rest off instead of rounding would give over 1e-3.
    for precision, tolerance in (("default", 6e-4), ("highest", 2e-6)):
        with jax.default_matmul_precision(precision):
            out = run(jk.dot_product_attention, *inputs, bias, key_value_seq_lengths=lengths)
        assert oracles.relative_error(out, expected) < tolerance


@pytest.mark.parametrize(
    ("queries", "keys", "dim"),
    [(1, 70, 8), (300, 1100, 64), (200, 600, 80), (520, 200, 32), (193, 257, 56)],
)
def test_tf32(run, queries, keys, dim):
    inputs = qkv(3, queries, keys, heads=4, dim=dim, kind="f32", key_heads=2)
    lengths = np.array([keys, keys // 2, 0]), np.array([queries, queries // 2 + 1, 1])
    real_keys, real_queries = (
        np.arange(n) < each[:, None] for n, each in zip((keys, queries), lengths, strict=True)
    )
    dirty = [
        jnp.where(real[..., None, None], x, np.nan)
        for real, x in zip((real_queries, real_keys, real_keys), inputs, strict=True)
    ]
    bias = stored(normal("bias", 3, 1, 1, keys), "f32")
    q, k = np.arange(queries)[:, None], np.arange(keys)
    allowed = (
        real_queries[:, None, :, None] & real_keys[:, None, None] & (k >= q - 90) & (k <= q + 900)
    )

    def attend(implementation):
        return jk.dot_product_attention(
            *dirty,
            bias,
            key_value_seq_lengths=lengths[0],
            query_seq_lengths=lengths[1],
            local_window_size=(90, 900),
            implementation=implementation,
        )

    with jax.default_matmul_precision("tensorfloat32"):
        out = run(jax.jit(attend, static_argnames="implementation"))
    # TF32 has float16's 11 bits, in Q, K, V and the weights.
    check(out, *inputs, roundings=4, dtype=F16, bias=bias, allowed=allowed)


def test_long_float32_sums_do_not_drift(run):
    query, key, value = qkv(1, 4, 20000, heads=1, dim=64, kind="f32")
    check(run(jk.dot_product_attention, query, key, value + 3), query, key, value + 3)


@pytest.mark.parametrize("dim", [64, 26])
@pytest.mark.parametrize(("grid", "group_size"), [("int4-asymmetric", 16), ("int8", None)])
def test_groups_in_and_out(run, dim, grid, group_size):
    fmt = oracles.grouped(grid, group_size)
    query, key, value = qkv(dim=dim, kind="f32")
    key = oracles.in_groups(exact(key), fmt)
    out = run(jk.dot_product_attention, query, key, value, out_format=fmt)
    oracles.assert_quantized(out, oracles.attention(query, key, value), fmt)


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
