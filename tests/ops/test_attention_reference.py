"""The fallback and the derivatives on long sequences, where they take the queries in parts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.ops import attention_reference
from tests.ops.attention_paths import qkv
from tests.oracles import BF16, F32, normal, relative_error
from tests.programs import MOVES, every_axis_type


def options(length):
    places = np.arange(length)
    return {
        "plain": {},
        "key bias": {"bias": normal("bias", 2, 1, 1, length).astype(F32), "is_causal": True},
        "key mask": {"mask": places % 3 > 0, "local_window_size": (9, 4)},
        "lengths": {"query_seq_lengths": [20, length], "key_value_seq_lengths": [0, 30]},
        "segments": {"segment_ids": np.tile(places // 11 % 2, (2, 1))},
    }


SQUARE = {"bias": normal("bias", 4, 43, 43).astype(F32), "mask": normal("mask", 2, 1, 43, 43) > 0}


@pytest.fixture
def in_parts(monkeypatch):
    def switch(size):
        monkeypatch.setattr(attention_reference, "_PART_SCORES", 0)
        monkeypatch.setattr(attention_reference, "_FEWEST_QUERIES", size)
        jax.clear_caches()

    yield switch
    jax.clear_caches()


def with_gradients(inputs, bias=None, **given):
    def loss(inputs, bias, scale):
        results = jk.dot_product_attention(
            *inputs, bias, scale=scale, return_residual=True, **given
        )
        return jnp.sin(results[0].astype(F32)).sum(), results

    return jax.grad(loss, (0, 1, 2), has_aux=True)(inputs, bias, 0.2)


@pytest.mark.parametrize("given", [*options(43).values(), SQUARE], ids=[*options(1), "square"])
def test_parts_change_neither_results_nor_gradients(in_parts, given):
    def run():
        f = jax.jit(lambda inputs: with_gradients(inputs, **given, implementation="xla"))
        return jax.tree.leaves(f(qkv(2, 43, heads=4, dim=8, kind="f32", key_heads=2)))

    expected = run()
    in_parts(8)
    for got, whole in zip(run(), expected, strict=True):
        assert_allclose(got, whole, atol=1e-5 if got.ndim else 1e-4)  # The scale sums all.


def test_the_parts_gradients_add_up_in_float32(in_parts):
    def loss(value, bias):
        zeros = jnp.zeros((1, 1024, 1, 8), BF16)
        return jk.dot_product_attention(zeros, zeros[:, :2], value, bias)[..., 0].sum()

    in_parts(1)
    value = jnp.zeros((1, 2, 1, 8), BF16).at[:, 0].set(1)
    of_value, of_bias = jax.jit(jax.grad(loss, (0, 1)))(value, jnp.zeros(2, BF16))
    assert of_value[0, :, 0, 0].tolist() == [512, 512] and of_bias.tolist() == [256, -256]


@pytest.mark.parametrize("name", options(1))
def test_memory_is_linear_in_the_length(name):
    def spare_bytes(length):
        f = jax.jit(lambda inputs: with_gradients(inputs, **options(length)[name]))
        with jax.default_device("cpu"):
            program = f.lower([jax.ShapeDtypeStruct((2, length, 4, 32), BF16)] * 3).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert spare_bytes(2**15) < 4.4 * spare_bytes(2**13)


@every_axis_type
def test_a_sharded_batch_stays_on_its_devices(in_parts, axis_type):
    in_parts(8)
    inputs, f = jax.device_get(qkv(4, 43, kind="f32")), jax.jit(with_gradients)
    mesh = Mesh(jax.devices("cpu"), "batch", axis_types=(axis_type,))
    sharded = jax.device_put(inputs, NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh):
        got, text = f(sharded), f.lower(sharded).compile().as_text()
    assert not re.search(MOVES, text)
    for ours, expected in zip(jax.tree.leaves(got), jax.tree.leaves(f(inputs)), strict=True):
        assert relative_error(ours, expected) < 1e-4
