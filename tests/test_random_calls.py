"""Shapes, formats and values that Hypothesis draws, against float64.

The examples are the same on every run. `--hypothesis-profile=thorough` draws many, and new ones.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.ops.attention_paths import check, qkv
from tests.ops.matmuls import INPUTS, SLACK, operands
from tests.oracles import (
    F32,
    GRIDS,
    KINDS,
    assert_quantized,
    assert_rounded,
    exact,
    format_of,
    gathered_and_scattered,
    grouped,
    in_groups,
    stored,
)


def sizes(most):
    """Often at or beside a multiple of what a vector or a tile holds."""
    edges = st.tuples(st.sampled_from([8, 32, 64, 128]), st.integers(1, 20), st.integers(-1, 1))
    return st.integers(1, most) | edges.map(lambda e: (e[0] * e[1] + e[2] - 1) % most + 1)


floats = st.sampled_from(["bf16", "f16", "f32"])
kinds = st.sampled_from(KINDS)
formats = st.builds(grouped, st.sampled_from(list(GRIDS)), st.none() | sizes(300))
leading = st.lists(st.integers(1, 9), max_size=2)
randoms = st.integers(0, 2**32 - 1).map(np.random.default_rng)
activations = st.sampled_from(list(oracles.ACTIVATIONS))


@st.composite
def values(draw, *shape):
    """They fit float16, and may have a large mean, outliers, ties, or zeros."""
    random = draw(randoms)
    x = random.standard_normal(shape)
    x = draw(
        st.sampled_from(
            [
                x,
                x + 30,
                np.where(random.random(shape) < 0.01, 100 * x, x),
                np.rint(4 * x) / 2,
                x * (random.random((*shape[:-1], 1)) < 0.5),
            ]
        )
    )
    return x * 2.0 ** draw(st.integers(-10, 5))


def indices_around(random, count, *shape):
    strays = random.choice([-(2**31), -1, count, 2**31 - 1], shape)
    return np.where(random.random(shape) < 0.1, strays, random.integers(count, size=shape))


@given(st.data(), leading, sizes(3000), floats, formats)
def test_quantize_and_dequantize(run, data, batch, width, kind, fmt):
    x = stored(data.draw(values(*batch, width)), kind)
    q, slack = run(jk.quantize, x, fmt), 1e-6 * np.abs(exact(x)).max()
    assert_quantized(q, exact(x), fmt, slack)
    assert_rounded(run(jk.dequantize, q), exact(q), slack)


@given(st.data(), sizes(600), formats, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_value_that_is_not_finite_spoils_only_its_group(run, data, width, fmt, wrong):
    x = data.draw(values(data.draw(sizes(100)), width)).astype(F32)
    row, column = (data.draw(st.integers(0, size - 1)) for size in x.shape)
    expected, size = exact(run(jk.quantize, x, fmt)), fmt.group_size or width
    expected[row, column // size * size :][:size] = np.nan
    x = x.copy()
    x[row, column] = wrong
    assert_array_equal(exact(run(jk.quantize, x, fmt)), expected)


@given(st.data(), leading, sizes(3000), kinds, kinds, kinds, st.booleans(), st.booleans())
def test_norm(run, data, batch, width, kind, skip_kind, out_kind, rms, post_norm):
    x, skip = (stored(data.draw(values(*batch, width)), each) for each in (kind, skip_kind))
    gamma, beta = data.draw(randoms).uniform(-1, 1, (2, width)).astype(F32)
    total = exact(x) + exact(skip)
    expected = oracles.layer_norm(total, gamma, beta, rms=rms)
    formats = {"out_format": format_of(out_kind, np.abs(expected).max()), "residual_format": F32}
    out, residual = run(
        jk.skip_layer_norm, x, skip, gamma, beta, rms=rms, post_norm=post_norm, **formats
    )
    # The sum is rounded to float32, and the norm divides that error by the deviation.
    rounding = 2**-22 * (np.abs(exact(x)) + np.abs(exact(skip))).max(-1, keepdims=True)
    slack = 1e-5 + 2 * rounding / np.sqrt(total.var(-1, keepdims=True) + 1e-5)
    assert_rounded(out, expected, slack)
    assert_rounded(residual, *((expected, slack) if post_norm else (total, rounding)))


@given(st.data(), sizes(50), sizes(600), leading, floats | formats, st.integers(-5, 5), randoms)
def test_lookup(run, data, rows, width, batch, fmt, offset, random):
    table = data.draw(values(rows, width))
    table = stored(table, fmt) if isinstance(fmt, str) else in_groups(table, fmt)
    ids = indices_around(random, rows, *batch)
    row = ids - offset
    expected = exact(table)[row.clip(0, rows - 1)] * ((row >= 0) & (row < rows))[..., None]
    out = run(jk.embedding_lookup, table, ids, offset=offset, dtype=F32)
    assert_rounded(out, expected, 1e-6 * np.abs(expected).max())


@given(sizes(700), sizes(600), sizes(600), st.sampled_from(INPUTS), floats, activations)
def test_linear(run, rows, depth, columns, kind, out_kind, activation):
    arguments = operands(kind, rows, depth, columns)
    out = run(jk.linear, *arguments, activation=activation, out_format=format_of(out_kind))
    assert_rounded(out, oracles.linear(*arguments, activation), SLACK)


@given(sizes(700), sizes(600), sizes(600), st.sampled_from(["bf16", "f16"]), formats)
def test_linear_with_a_weight_in_any_format(run, rows, depth, columns, kind, fmt):
    x, weight, bias = operands(kind, rows, depth, columns)
    weight = in_groups(exact(weight), fmt)
    out = run(jk.linear, x, weight, bias, out_format=F32)
    # A kernel may round each weight twice to the dtype of x, at the size of its row's largest.
    largest = np.abs(exact(weight)).max(-1)
    rounding = 2 * oracles.ROUNDING[x.dtype][0] * largest
    slack = SLACK + 3 * rounding * np.linalg.norm(exact(x), axis=-1, keepdims=True)
    assert_rounded(out, oracles.linear(x, weight, bias), slack)


@given(sizes(700), sizes(600), sizes(1700), st.sampled_from(INPUTS), kinds, st.booleans())
def test_linear_and_norm(run, rows, depth, columns, kind, skip_kind, rms):
    x, weight, bias = operands(kind, rows, depth, columns + 7)
    skip = stored(oracles.normal("skip", rows, columns + 7), skip_kind)
    formats = {"out_format": F32, "residual_format": F32}
    out, residual = run(jk.linear_skip_layer_norm, x, weight, skip, bias, rms=rms, **formats)
    total = oracles.linear(x, weight) + exact(skip)
    assert_rounded(residual, total, SLACK)
    assert_rounded(out, oracles.layer_norm(total, bias, rms=rms), 5 * SLACK)


@given(st.data(), sizes(300), sizes(300), sizes(128), floats, st.booleans(), randoms)
def test_attention(run, data, queries, keys, head_dim, kind, is_causal, random):
    batch, key_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    inputs = qkv(batch, queries, keys, key_heads * group, head_dim, kind, key_heads)
    scores = (batch, key_heads * group, queries, keys)
    shapes = st.tuples(*(st.sampled_from([1, size]) for size in scores))
    options, allowed = {}, np.tri(queries, keys, dtype=bool) if is_causal else True
    if data.draw(st.booleans()):
        options["bias"] = stored(random.standard_normal(data.draw(shapes)), kind)
    if data.draw(st.booleans()):
        options["mask"] = random.random(data.draw(shapes)) < 0.7
        allowed = allowed & options["mask"]
    if data.draw(st.booleans()):
        options["key_value_seq_lengths"] = lengths = indices_around(random, keys, batch)
        allowed = allowed & (np.arange(keys) < lengths.reshape(-1, 1, 1, 1))
    out = run(jk.dot_product_attention, *inputs, is_causal=is_causal, **options)
    check(out, *inputs, bias=options.get("bias", 0.0), allowed=allowed)


@given(leading, sizes(5000), sizes(5000), st.sampled_from(["distinct", "repeats", "any"]), randoms)
def test_sort(run, batch, num_tokens, keep, kind, random):
    indices = indices_around(random, num_tokens, *batch, keep)
    if kind == "distinct":
        indices = np.argsort(random.random((*batch, num_tokens)))[..., :keep]
    elif kind == "repeats":
        indices %= num_tokens
    assert_array_equal(run(jk.sort_tokens, indices, num_tokens), np.sort(indices))


@given(st.integers(1, 4), sizes(200), sizes(200), sizes(300), floats, randoms)
def test_gather_and_scatter(run, batch, length, keep, width, kind, random):
    x, part = (stored(random.standard_normal((batch, n, width)), kind) for n in (length, keep))
    indices = indices_around(random, length, batch, keep)
    gathered, scattered = gathered_and_scattered(exact(x), exact(part), indices)
    assert_array_equal(exact(run(jk.gather_tokens, x, indices)), gathered)
    assert_array_equal(exact(run(jk.scatter_tokens, x, part, indices)), scattered)
