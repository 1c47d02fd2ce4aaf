"""The backward passes of the norm and of the matmuls."""

import functools

import jax
import numpy as np
import pytest

import jaxkern as jk
from tests import oracles
from tests.oracles import BF16, ROUNDING, exact, normal, relative_error, stored


@functools.partial(jax.jit, static_argnames=("op", "options", "implementation"))
def _pull_back(op, floats, cotangents, constants, options, implementation):
    def f(floats):
        results = op(**floats, **constants, **dict(options), implementation=implementation)
        return jax.tree.leaves(results)[: len(cotangents)]

    results, pull_back = jax.vjp(f, floats)
    return results, pull_back(cotangents)[0]


def pull_back(op, floats, cotangents, constants=None, *, implementation, **options):
    """The first results of `op`, as many as have cotangents, and the gradients of `floats`."""
    return _pull_back(op, floats, cotangents, constants or {}, (*options.items(),), implementation)


def assert_gradients(got, expected, floats, rounding=None):
    for name, value in floats.items():
        assert got[name].dtype == value.dtype
        limit = max(ROUNDING[np.dtype(rounding or value.dtype)][0], 1e-5)
        assert relative_error(got[name], expected[name]) < limit, name


def column_sums(x):
    return x.reshape(-1, x.shape[-1]).sum(axis=0)


def norm_gradients(total, gamma, cotangents, rms=False, post_norm=False):
    pull, *others = map(exact, cotangents)
    pull, direct = (pull + sum(others), 0) if post_norm else (pull, sum(others))
    centred = total - (0 if rms else total.mean(-1, keepdims=True))
    deviation = np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    unit, scaled = centred / deviation, pull * exact(gamma)
    level = 0 if rms else scaled.mean(-1, keepdims=True)
    x = (scaled - level - unit * (scaled * unit).mean(-1, keepdims=True)) / deviation + direct
    sums = {"bias": x, "gamma": pull * unit, "beta": pull}
    return {"x": x, "skip": x} | {name: column_sums(terms) for name, terms in sums.items()}


def arrays(kind, **shapes):
    return {name: stored(normal(name, *shape), kind) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("shape", "kind", "rms", "post_norm"),
    [
        ((8,), "f32", False, False),
        ((3, 37, 64), "bf16", False, True),
        ((5000, 136), "f16", True, False),
        ((4001, 768), "bf16", False, False),
        ((2000, 1024), "f32", True, False),
        ((1500, 1544), "bf16", False, False),
        ((150, 9216), "f32", False, True),
        ((5, 9224), "bf16", False, False),
        ((7, 1001), "bf16", False, False),
    ],
)
def test_the_norm(run, shape, kind, rms, post_norm):
    floats = arrays(kind, x=shape, skip=shape)
    floats |= arrays("f32", **dict.fromkeys(["gamma", "beta", "bias"], shape[-1:]))
    cotangents = list(arrays(kind, out=shape, residual=shape).values())[: 2 - post_norm]
    _, got = run(pull_back, jk.skip_layer_norm, floats, cotangents, rms=rms, post_norm=post_norm)
    total = sum(exact(floats[name]) for name in ("x", "skip", "bias"))
    assert_gradients(
        got, norm_gradients(total, floats["gamma"], cotangents, rms, post_norm), floats
    )


def test_a_norm_of_mixed_formats_whose_mean_dwarfs_the_deviation(run):
    x = stored(normal("x", 40, 256), "int8")
    floats = {"skip": stored(1e4 + normal("skip", 40, 256), "f32")} | arrays("bf16", gamma=[256])
    cotangents = [stored(normal(kind, 40, 256), kind) for kind in ("f32", "bf16")]
    options = {"post_norm": True, "residual_format": BF16}
    _, got = run(pull_back, jk.skip_layer_norm, floats, cotangents, {"x": x}, **options)
    total = exact(x) + exact(floats["skip"])
    expected = norm_gradients(total, floats["gamma"], cotangents, post_norm=True)
    assert_gradients(got, expected, floats, rounding=BF16)


def matmul(kind, rows, depth, columns):
    floats = arrays(kind, x=(*rows, depth)) | arrays("f32", bias=[columns])
    weight = normal("weight", columns, depth, deviation=depth**-0.5)
    return floats | {"weight": stored(weight, kind)}


def matmul_gradients(floats, of_product):
    x, flat = exact(floats["x"]), of_product.reshape(-1, of_product.shape[-1])
    weight = flat.T @ x.reshape(len(flat), -1)
    return {"x": of_product @ exact(floats["weight"]), "weight": weight, "bias": flat.sum(axis=0)}


@pytest.mark.parametrize(
    ("activation", "kind", "rows", "columns"),
    [
        *(
            (name, "bf16", (3, 333), 520)
            for name in ("gelu_erf", "gelu_tanh", "relu", "silu", None)
        ),
        ("gelu_erf", "bf16", (9000,), 1536),
        ("gelu_erf", "bf16", (300,), 77),
        ("silu", "bf16", (3,), 64),
        ("gelu_tanh", "f16", (300,), 264),
        ("gelu_erf", "f32", (300,), 264),
    ],
)
def test_linear(run, activation, kind, rows, columns):
    floats, cotangent = matmul(kind, rows, 96, columns), stored(normal("c", *rows, columns), kind)

    def op(implementation):
        implementation = None if kind == "f32" and implementation == "cuda" else implementation
        options = {"activation": activation, "implementation": implementation}
        return pull_back(jk.linear, floats, [cotangent], **options)

    (out,), got = run(op)
    x, weight, bias = (exact(floats[name]) for name in ("x", "weight", "bias"))
    oracles.assert_rounded(out, oracles.linear(x, weight, bias, activation), 2e-5)
    ahead, behind = (oracles.linear(x, weight, bias + step, activation) for step in (1e-7, -1e-7))
    expected = matmul_gradients(floats, exact(cotangent) * (ahead - behind) / 2e-7)
    assert_gradients(got, expected, floats, rounding=cotangent.dtype)


@pytest.mark.parametrize("activation", ["gelu_erf", "gelu_tanh", "relu", "silu"])
def test_slopes_far_from_zero(run, activation):
    floats = {"bias": np.float32([-3e4, -200, 200, 3e4] * 2)}
    constants = {"x": np.zeros((1, 8), BF16), "weight": np.zeros((8, 8), BF16)}
    cotangents = [np.ones((1, 8), BF16)]
    _, got = run(pull_back, jk.linear, floats, cotangents, constants, activation=activation)
    np.testing.assert_allclose(got["bias"], [0, 0, 1, 1] * 2, atol=1e-6)


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize(("kind", "rows"), [("bf16", 5), ("bf16", 2500), ("f16", 700)])
def test_the_matmul_that_ends_in_a_norm(run, kind, rows, post_norm):
    shape = (rows, 768)
    floats = matmul(kind, [rows], 64, 768) | arrays(kind, skip=shape)
    floats |= arrays("f32", gamma=[768], beta=[768])
    cotangents = list(arrays(kind, out=shape, residual=shape).values())[: 2 - post_norm]
    results, got = run(
        pull_back, jk.linear_skip_layer_norm, floats, cotangents, post_norm=post_norm
    )
    x, weight, bias, skip, gamma, beta = (
        exact(floats[name]) for name in ("x", "weight", "bias", "skip", "gamma", "beta")
    )
    total = x @ weight.T + bias + skip
    for result, values in zip(
        results, (oracles.layer_norm(total, gamma, beta), total), strict=False
    ):
        oracles.assert_rounded(result, values, 1e-4)
    expected = norm_gradients(total, gamma, cotangents, post_norm=post_norm)
    expected |= matmul_gradients(floats, expected["skip"])
    assert_gradients(got, expected, floats, rounding=cotangents[0].dtype)


def test_a_product_whose_mean_dwarfs_its_deviation(run):
    floats = matmul("bf16", [300], 64, 256) | arrays("f32", gamma=[256])
    floats["bias"] += 300
    cotangents = [stored(normal("c", 300, 256), "bf16")]
    _, got = run(pull_back, jk.linear_skip_layer_norm, floats, cotangents, {"skip": None})
    total = oracles.linear(floats["x"], floats["weight"], floats["bias"])
    expected = norm_gradients(total, floats["gamma"], cotangents)
    expected |= matmul_gradients(floats, expected["x"])
    assert_gradients(got, expected, floats, rounding=BF16)


def test_a_sum_beyond_float16_still_has_a_gradient(run):
    floats = {"x": stored(300 * normal("x", 40, 64), "f16")} | arrays("f32", gamma=[64])
    constants = {"weight": stored(100 * normal("weight", 64, 64), "f16"), "skip": None}
    cotangents = [stored(100 * normal("c", 40, 64), "f16")]
    _, got = run(pull_back, jk.linear_skip_layer_norm, floats, cotangents, constants)
    total = exact(floats["x"]) @ exact(constants["weight"]).T
    expected = norm_gradients(total, floats["gamma"], cotangents)
    expected["x"] = expected["x"] @ exact(constants["weight"])
    assert_gradients(got, expected, floats, rounding=np.float16)


@pytest.mark.parametrize("name", ["norm", "linear", "activation", "both"])
def test_nothing_comes_from_padding_or_goes_to_it(run, name):
    lengths, shape = np.array([0, 130, 77]), (3, 130, 64)
    real = np.arange(130) < lengths[:, None]
    norm = arrays("bf16", skip=shape, gamma=[64], beta=[64])
    product = matmul("bf16", shape[:2], 64, 64)
    op, floats, options = {
        "norm": (jk.skip_layer_norm, norm | arrays("bf16", x=shape, bias=[64]), {}),
        "linear": (jk.linear, product, {}),
        "activation": (jk.linear, product, {"activation": "gelu_erf"}),
        "both": (jk.linear_skip_layer_norm, product | norm, {}),
    }[name]
    given = (
        floats,
        list(arrays("bf16", out=shape, residual=shape).values())[: 1 + ("skip" in floats)],
    )
    padded = jax.tree.map(lambda x: x.at[~real].set(np.nan) if x.ndim == 3 else x, given)
    alone = jax.tree.map(lambda x: x[real] if x.ndim == 3 else x, given)
    _, got = run(pull_back, op, *padded, {"lengths": lengths}, **options)
    _, expected = run(pull_back, op, *alone, **options)
    assert not any(exact(x)[~real].any() for x in got.values() if x.ndim == 3)
    got = {name: x[real] if x.ndim == 3 else x for name, x in got.items()}
    assert_gradients(got, expected, floats, rounding=BF16)
