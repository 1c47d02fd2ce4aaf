import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.oracles import BF16, F32, normal
from tests.programs import MOVES, every_axis_type

INDICES = np.array([[0, 2, 3, 7], [1, 4, 5, 6], [0, 1, 6, 7], [2, 3, 4, 5]])
X = normal("x", 4, 8, 32).astype(F32)


def extras_for(indices=INDICES, **keywords):
    seen = {}
    jk.with_token_drop(lambda part, **extras: seen.update(extras) or part, X, indices, **keywords)
    return seen


def causal_block():
    block = jk.Block.init(jax.random.key(0), 32, 2, 64, is_causal=True, dtype=F32)
    return jax.tree.map(lambda leaf: leaf * 10 if leaf.ndim > 1 else leaf, block)


def test_kept_tokens_are_a_sequence_of_their_own_and_the_others_pass(run):
    block = causal_block()
    got = run(jk.with_token_drop, functools.partial(jk.transformer_block, block), X, INDICES)
    expected = X.copy()
    for row, kept in zip(expected, INDICES, strict=True):
        row[kept] = oracles.block(block, row[None, kept])[0]
    assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("rest", [(), (3, 2)])
def test_per_token_arrays_follow_each_sequence(batch, rest):
    values = normal("positions", batch, 8, *rest).astype(F32)
    seen = extras_for(per_token={"positions": values, "absent": None})
    expected = [values[b % batch, kept] for b, kept in enumerate(INDICES)]
    assert_array_equal(seen["positions"], expected)
    assert seen["absent"] is None


@pytest.mark.parametrize("dtype", [bool, BF16])
@pytest.mark.parametrize(
    "shape", [(8, 8), (8,), (2, 8, 8), (4, 1, 1, 8), (4, 1, 8, 1), (4, 2, 8, 8), (1, 2, 1, 1)]
)
def test_pairwise_arrays_follow_each_sequence_and_stay_small(shape, dtype):
    values = normal("bias", *shape).clip(0).astype(dtype)
    got = extras_for(pairwise={"bias": values})["bias"]
    full = np.broadcast_to(values, (4, 2, 8, 8))
    expected = [each[:, kept][:, :, kept] for each, kept in zip(full, INDICES, strict=True)]
    assert_array_equal(np.broadcast_to(got, (4, 2, 4, 4)), expected)
    assert got.dtype == dtype
    assert got.shape[1:] == tuple(min(n, 4) for n in (1, 1, *shape)[-3:])


def test_an_index_outside_the_sequence_gathers_zeros():
    ones = {"per_token": {"a": np.ones((1, 8))}, "pairwise": {"b": np.ones(8, bool)}}
    seen = extras_for(np.tile([-1, 3, 8], (4, 1)), **ones)
    assert_array_equal(seen["a"][0], [0, 1, 0])
    assert_array_equal(seen["b"][0, 0, 0], [False, True, False])


@pytest.mark.parametrize("indices", [INDICES, INDICES[:, ::-1], INDICES - 1, INDICES + 2])
def test_no_kept_token_attends_to_padding(indices):
    block, lengths = causal_block(), np.array([3, 100, 0, 5])
    real = np.arange(8) < lengths[:, None]
    layer = functools.partial(jk.transformer_block, block)
    got = jk.with_token_drop(layer, np.where(real[..., None], X, np.nan), indices, lengths=lengths)
    expected = X.copy()
    for row, chosen, length in zip(expected, indices, lengths.clip(0, 8), strict=True):
        if len(kept := chosen[(chosen >= 0) & (chosen < length)]):
            row[kept] = oracles.block(block, row[None, kept])[0]
    assert_allclose(np.asarray(got)[real], expected[real], atol=1e-4)


def test_a_layer_in_another_dtype_rounds_no_dropped_token():
    got = jk.with_token_drop(lambda part: jnp.zeros(part.shape, BF16), X, INDICES)
    assert_array_equal(got[0, 1], X[0, 1])
    assert_array_equal(got[0, 0], 0)


def test_gradients_are_those_of_indexing(run):
    def layer(part, bias):
        return jnp.sin(part) * bias[:, 0].sum(axis=-1, keepdims=True)

    def ours(x, bias, implementation):
        options = {"pairwise": {"bias": bias}, "implementation": implementation}
        return jnp.square(jk.with_token_drop(layer, x, INDICES, **options)).sum()

    def indexed(x, bias):
        place = np.arange(4)[:, None], INDICES
        part = layer(x[place], bias[INDICES[:, :, None], INDICES[:, None, :]][:, None])
        return jnp.square(jnp.asarray(x).at[place].set(part)).sum()

    arguments = X, normal("bias", 8, 8).astype(F32)
    got, expected = run(jax.grad(ours, (0, 1)), *arguments), jax.grad(indexed, (0, 1))(*arguments)
    for a, b in zip(got, expected, strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_the_gradient_of_a_shared_bias_adds_up_in_float32():
    def total(bias):
        x, indices = jnp.zeros((1000, 2), BF16), np.zeros((1000, 1), int)
        y = jk.with_token_drop(lambda _, b: b[:, 0, 0], x, indices, pairwise={"b": bias})
        return y.sum()

    assert_array_equal(jax.grad(total)(jnp.zeros((2, 2), BF16)).astype(F32), [[1000, 0], [0, 0]])


@every_axis_type
@pytest.mark.parametrize("shared_bias", [True, False])
def test_a_sharded_batch_stays_on_its_devices(axis_type, shared_bias):
    block = causal_block()

    @jax.jit
    def f(x, indices, lengths):
        bias = X[0, :, :8] if shared_bias else x[:, None, :, :8]

        def layer(part, shift, **extras):
            return jk.transformer_block(block, part + shift, **extras)

        extras = {"per_token": {"shift": X[:1]}, "pairwise": {"bias": bias}}
        return jk.with_token_drop(layer, x, indices, lengths=lengths, **extras)

    arguments = X, INDICES, np.array([8, 5, 7, 4])
    mesh = Mesh(jax.devices("cpu"), "batch", axis_types=(axis_type,))
    specs = P("batch"), P(), P("batch")  # Indices from `sample_tokens` are replicated.
    sharded = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        got, text = f(*sharded), f.lower(*sharded).compile().as_text()
    assert not re.search(MOVES, text)
    assert_allclose(got, f(*arguments), atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"indices": INDICES[0]}, ValueError, r"indices must be \[batch, keep\]"),
        ({"lengths": [1, 2]}, ValueError, "lengths must have shape"),
        ({"per_token": {"a": np.ones(8)}}, ValueError, r"per_token\['a'\] must be \[batch, length"),
        ({"pairwise": {"a": np.ones((4, 8))}}, ValueError, r"pairwise\['a'\] must broadcast"),
        ({"per_token": np.ones((4, 8))}, TypeError, "per_token must be a dict"),
        ({"per_token": {"a": X}, "pairwise": {"a": 1.0}}, ValueError, "got 'a' twice"),
        ({"layer": lambda part: part[:, :1]}, ValueError, "the layer's result must have shape"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        jk.with_token_drop(**{"layer": lambda part: part, "x": X, "indices": INDICES} | keywords)


@pytest.mark.parametrize(
    ("start", "total_steps", "stages"), [(64, 1000, 8), (1, 7, 2), (510, 100, 8), (100, 3, 50)]
)
def test_the_schedule_rises_in_few_stages(start, total_steps, stages):
    options = {"start": start, "num_tokens": 512, "total_steps": total_steps, "stages": stages}
    keeps = [jk.keep_schedule(step, **options) for step in range(total_steps + 2)]
    assert keeps == sorted(keeps) and len(set(keeps)) <= stages
    assert keeps[0] == start and keeps.index(512) == total_steps and keeps[-1] == 512
    line = np.linspace(start, 512, total_steps + 1)
    assert np.abs(keeps[:-1] - line).max() <= (512 - start) / (stages - 1) + 1


def test_the_schedule_takes_an_optimizers_count():
    schedule = functools.partial(jk.keep_schedule, start=64, num_tokens=128, total_steps=10)
    assert type(schedule(jnp.int32(5))) is int and schedule(jnp.int32(5)) == schedule(5) == 91
    assert schedule(0, start=128, stages=1) == schedule(0, total_steps=0) == 128
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(schedule)(5)
    for keywords in ({"step": -1}, {"start": 129}, {"stages": 1}):
        with pytest.raises(ValueError, match="must be at least"):
            schedule(**{"step": 0} | keywords)


def test_random_keys_are_refused_by_their_name():
    keys = jax.random.split(jax.random.key(0), (1, 3))
    with pytest.raises(TypeError, match=r"per_token\['keys'\] must hold numbers"):
        jk.with_token_drop(lambda x, keys: x, np.ones((1, 3)), [[0]], per_token={"keys": keys})
