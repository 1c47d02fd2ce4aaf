import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.oracles import BF16, F32, exact, normal

nnx = pytest.importorskip("flax.nnx")
X = normal("x", 2, 3, 10, 64).astype(F32)
REAL = (jnp.arange(10) < jnp.array([[10], [4], [7]])).astype(F32)


def layers(**options):
    """Flax's own, and the same with our attention."""
    options = {"num_heads": 4, "in_features": 64, "decode": False} | options
    return [
        nnx.MultiHeadAttention(**options, attention_fn=f, rngs=nnx.Rngs(0))
        for f in (nnx.dot_product_attention, jk.flax_attention)
    ]


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({}, {}),
        ({"precision": "F32_F32_F32"}, {}),
        ({}, {"mask": nnx.make_causal_mask(X[..., 0])}),
        ({"num_kv_heads": 2, "precision": "highest"}, {"is_causal": True}),
        ({"dropout_rate": 0.5, "deterministic": True}, {"mask": REAL[:, None, None]}),
    ],
)
def test_values_and_gradients_are_those_of_flax(options, keywords):
    def with_gradient(layer):
        out, pull_back = jax.vjp(lambda x: layer(x, **keywords), X)
        return out, *pull_back(X)

    theirs, ours = map(with_gradient, layers(**options))
    assert_allclose(ours, theirs, atol=2e-5)


def test_a_padded_query_gives_zeros_and_the_others_are_those_of_flax():
    mask = nnx.make_attention_mask(REAL, REAL)
    theirs, ours = (layer(X[0], mask=mask) for layer in layers())
    assert_allclose(ours, theirs * REAL[..., None], atol=1e-5)


def test_decoding_in_bfloat16():
    steps = []
    for layer in layers(decode=True, dtype=BF16):
        layer.init_cache(X[0].shape, BF16)
        steps.append(jnp.stack([layer(X[0, :, i : i + 1]) for i in range(3)]))
    assert steps[1].dtype == BF16
    assert_allclose(exact(steps[1]), exact(steps[0]), atol=0.04)


@pytest.mark.parametrize("precision", [jax.lax.Precision.HIGHEST, ("default", "highest")])
def test_the_precision_is_passed_on(precision):
    def attend(x):
        return jk.flax_attention(x, x, x, precision=precision, implementation="xla")

    with jax.default_matmul_precision(None):
        assert "HIGHEST" in jax.jit(attend).lower(X).as_text()


def test_what_needs_the_weights_is_refused():
    with pytest.raises(ValueError, match="dropout_rate must be 0"):
        layers(dropout_rate=0.1, deterministic=False)[1](X)
    with pytest.raises(ValueError, match="sow_weights must be False"):
        layers()[1](X, sow_weights=True)
