"""The gradients of Q, K and V, on each backward kernel."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from tests.oracles import ROUNDING, exact, normal, relative_error, stored
from tests.runners import run_on_portable_too  # noqa: F401


def expected_gradients(query, key, value, cotangent, allowed, scale):
    sharers = query.shape[-2] // key.shape[-2]
    query, cotangent = (exact(x).swapaxes(-2, -3) for x in (query, cotangent))
    key, value = (np.repeat(exact(x), sharers, -2).swapaxes(-2, -3) for x in (key, value))
    weights = np.exp(scale * query @ key.mT) * allowed
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    pulls = cotangent @ value.mT
    of_scores = scale * weights * (pulls - (weights * pulls).sum(-1, keepdims=True))

    def shared(x):
        return x.reshape(len(x), -1, sharers, *x.shape[2:]).sum(axis=2)

    gradients = of_scores @ key, shared(of_scores.mT @ query), shared(weights.mT @ cotangent)
    return [x.swapaxes(-2, -3) for x in gradients]


def inputs(kind, queries, keys, heads, key_heads, head_dim):
    sizes = {"query": (queries, heads), "key": (keys, key_heads), "value": (keys, key_heads)}
    sizes["cotangent"] = sizes["query"]
    return [stored(normal(name, 3, *size, head_dim), kind) for name, size in sizes.items()]


def gradients(*arrays, implementation, **options):
    def pull_back(query, key, value, cotangent):
        def attend(*inputs):
            return jk.dot_product_attention(*inputs, **options, implementation=implementation)

        return jax.vjp(attend, query, key, value)[1](cotangent)

    return jax.jit(pull_back)(*arrays)


def assert_near(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert relative_error(ours, theirs) < 1.5 * ROUNDING[ours.dtype][0]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("bf16", (256, 256, 2, 2, 64)),
        ("bf16", (1, 300, 4, 2, 32)),
        ("bf16", (200, 3, 2, 1, 8)),
        ("bf16", (130, 321, 6, 2, 128)),
        ("f16", (193, 65, 3, 3, 40)),
        ("f16", (70, 190, 2, 1, 80)),
    ],
)
def test_shapes(run, kind, sizes):
    arrays = inputs(kind, *sizes)
    assert_near(run(gradients, *arrays), expected_gradients(*arrays, True, sizes[-1] ** -0.5))


QUERY, KEY = np.arange(300)[:, None], np.arange(300)
MASK = (normal("mask", 3, 4, 300, 300) > 0) & (QUERY % 50 > 0)
IDS = np.cumsum(normal("ids", 3, 300) > 2.2, axis=-1)
SAME = IDS[:, None, :, None] == IDS[:, None, None, :]
OPTIONS = {
    "causal": ({"is_causal": True}, KEY <= QUERY),
    "window": ({"local_window_size": (70, 5)}, (KEY >= QUERY - 70) & (KEY <= QUERY + 5)),
    "mask": ({"mask": MASK}, MASK),
    "key mask": ({"mask": MASK[:, :1, 1:2]}, MASK[:, :1, 1:2]),
    "query mask": ({"mask": MASK[:1, :, :, :1]}, MASK[:1, :, :, :1]),
    "segments": ({"segment_ids": IDS, "is_causal": True}, SAME & (KEY <= QUERY)),
    "negative scale": ({"scale": -0.2, "is_causal": True}, KEY <= QUERY),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(run, name):
    (options, allowed), arrays = OPTIONS[name], inputs("bf16", 300, 300, 4, 2, 64)
    expected = expected_gradients(*arrays, allowed, options.get("scale", 1 / 8))
    assert_near(run(gradients, *arrays, **options), expected)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_nan_in_padding(run, head_dim):
    arrays = inputs("bf16", 300, 300, 2, 2, head_dim)
    queries, keys = np.array([129, 300, 50]), np.array([200, 64, 0])
    real = [lengths[:, None] > KEY for lengths in (queries, keys, keys, queries)]
    spoiled = [x.at[~each].set(np.nan) for x, each in zip(arrays, real, strict=True)]
    got = run(gradients, *spoiled, query_seq_lengths=queries, key_value_seq_lengths=keys)
    allowed = real[0][:, None, :, None] & real[1][:, None, None, :]
    assert_near(got, expected_gradients(*arrays, allowed, head_dim**-0.5))
    assert not any(exact(x)[~each].any() for x, each in zip(got, real, strict=False))


@pytest.mark.parametrize("spoiled", range(3))
def test_nan_stays_out_of_other_segments(run, spoiled):
    arrays, others = inputs("bf16", 300, 300, 2, 2, 64), IDS != 1
    expected = expected_gradients(*arrays, SAME, 1 / 8)
    for i in (spoiled, 3):
        arrays[i] = arrays[i].at[~others].set(np.nan)
    got = run(gradients, *arrays, segment_ids=IDS)
    assert_near([x[others] for x in got], [x[others] for x in expected])


@pytest.mark.parametrize("length", [40, 200])
def test_packed_sequences(run, length):
    real = normal("real", 5, length) > np.array([-9, 0, 9, 1, -1])[:, None]
    x, cotangent = (stored(normal(name, 5, length, 128) * real[..., None], "bf16") for name in "xc")
    weight = stored(normal("weight", 384, 128, deviation=0.09), "bf16")

    def attend(x, weight, implementation):
        packing = jk.pack_tokens(real, implementation=implementation)
        options = {"num_heads": 2, "packing": packing, "implementation": implementation}
        return packing.unpack(jk.multihead_attention(packing.pack(x), weight, **options))

    @jax.jit(static_argnames="implementation")
    def pull_back(x, weight, implementation):
        return jax.vjp(lambda *both: attend(*both, implementation), x, weight)[1](cotangent)

    qkv = stored(exact(x) @ exact(weight).T, "bf16").reshape(5, length, 3, 2, 64)
    heads = *np.moveaxis(exact(qkv), 2, 0), exact(cotangent).reshape(5, length, 2, 64)
    of_qkv = np.stack(expected_gradients(*heads, real[:, None, None, :], 1 / 8), 2)
    of_qkv = of_qkv.reshape(5, length, 384)
    expected = of_qkv @ exact(weight), np.einsum("btn,btk->nk", of_qkv, exact(x))
    assert_near(run(pull_back, x, weight), expected)
