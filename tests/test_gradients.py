"""Every op under differentiation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkern as jk
from tests.examples import DIFFERENTIABLE, examples
from tests.oracles import BF16, F32, INT8, normal, relative_error, stored
from tests.programs import lowered_for_cuda

every_smooth_op = pytest.mark.parametrize("name", DIFFERENTIABLE)


def of_floats(name, kind):
    """The op as a function of a dict of its float arguments, and that dict."""
    example = examples(kind, kind)[name]
    arguments = example.batched | example.shared
    floats = {key: value for key, value in arguments.items() if value.dtype in (F32, BF16)}

    def op(floats, implementation=None):
        return example(arguments | floats, {}, implementation)

    return op, floats


def loss_of(op):
    def loss(floats, implementation=None):
        results = jax.tree.leaves(op(floats, implementation))
        return sum(jnp.sin(result.astype(F32) + 1).sum() for result in results)

    return loss


def assert_near(got, expected, limit):
    for name in expected:
        assert got[name].dtype == expected[name].dtype
        assert relative_error(got[name], expected[name]) < limit, name


@every_smooth_op
def test_both_modes_against_finite_differences(name):
    op, floats = of_floats(name, "f32")
    check_grads(op, [floats], 1, eps=1e-2, rtol=5e-3)


@every_smooth_op
def test_second_order_against_differences_of_gradients(name):
    op, floats = of_floats(name, "f32")
    direction = {key: normal(f"d{key}", *x.shape).astype(F32) for key, x in floats.items()}
    gradient = jax.jit(jax.grad(loss_of(op)))
    ahead, behind = (
        gradient({key: floats[key] + step * direction[key] for key in floats})
        for step in (1e-3, -1e-3)
    )
    expected = {key: (ahead[key] - behind[key]) / 2e-3 for key in floats}
    assert_near(jax.jvp(gradient, [floats], [direction])[1], expected, 2e-3)
    assert_near(jax.vjp(gradient, floats)[1](direction)[0], expected, 2e-3)


@every_smooth_op
def test_16_bit_gradients_with_a_checkpoint_and_for_each_example(run, name):
    op, floats = of_floats(name, "bf16")
    versions = [floats, jax.tree.map(lambda leaf: leaf[::-1], floats)]

    @functools.partial(jax.jit, static_argnames="implementation")
    def gradients(versions, implementation):
        loss = jax.checkpoint(functools.partial(loss_of(op), implementation=implementation))
        return jax.vmap(jax.grad(loss))(jax.tree.map(lambda *each: jnp.stack(each), *versions))

    got = run(gradients, versions)
    for i, version in enumerate(versions):
        with jax.default_device("cpu"):
            wide = jax.tree.map(lambda leaf: np.asarray(leaf, F32), version)
            expected = jax.jit(jax.grad(loss_of(of_floats(name, "f32")[0])))(wide)
        ours = {key: leaf[i] for key, leaf in got.items()}
        assert_near(ours, jax.tree.map(lambda leaf: np.asarray(leaf, BF16), expected), 0.02)


@every_smooth_op
def test_transposing_the_backward_pass_gives_forward_mode(name):
    op, floats = of_floats(name, "bf16")
    results, pull_back = jax.vjp(op, floats)
    (got,) = jax.linear_transpose(pull_back, results)((floats,))
    expected = jax.jvp(op, [floats], [floats])[1]
    assert_near(*(dict(enumerate(jax.tree.leaves(x))) for x in (got, expected)), 0.02)


@pytest.mark.parametrize("shape", [(2, 1, 1, 6), (1, 2, 6, 6)])
def test_the_bias_and_the_scale_of_multihead_attention(shape):
    def attend(qkv_bias, bias_qk, scale):
        x, weight = stored(normal("x", 2, 6, 16), "f32"), stored(normal("w", 48, 16) / 4, "f32")
        options = {"num_heads": 2, "scale": scale, "lengths": [6, 4], "is_causal": True}
        return jk.multihead_attention(x, weight, qkv_bias, bias_qk, **options)

    arguments = normal("b", 48).astype(F32), normal("qk", *shape).astype(F32), np.float32(0.3)
    check_grads(jax.jit(attend), arguments, 1, eps=3e-3, rtol=5e-3)


def test_an_activation_does_not_repeat_the_product(hopper_plan):
    def loss(x, weight):
        return jk.linear(x, weight, activation="gelu_erf").sum()

    x, weight = stored(normal("x", 5, 32), "bf16"), stored(normal("w", 64, 32), "bf16")
    text = lowered_for_cuda(jax.value_and_grad(loss, (0, 1)), x, weight)
    assert text.count("dot_general") == 2  # One for each gradient.
    assert text.count("@jaxkern_linear(") == 1


def test_padding_does_not_reach_the_gradient_through_an_activation(run):
    def gradient(x, lengths=None, implementation=None):
        def loss(weight):
            options = {"activation": "silu", "lengths": lengths, "implementation": implementation}
            return jk.linear(x, weight, **options)[:3].sum()

        return jax.grad(loss)(stored(normal("w", 64, 32), "bf16"))

    x = stored(normal("x", 300, 32), "bf16")
    assert relative_error(run(gradient, x.at[3:].set(np.nan), 3), gradient(x[:3])) < 2**-8


@pytest.mark.parametrize(
    "f", [lambda x: jk.quantize(x, INT8), lambda x: jk.layer_norm(x, x[0], out_format=INT8)]
)
def test_a_quantized_result_cannot_be_differentiated(f):
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: jk.dequantize(f(x)).sum())(jnp.ones((2, 8)))
