import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern import layout
from tests.blocks import STYLES, expected, make_blocks, stack, tokens
from tests.oracles import BF16, F32, exact, normal, relative_error, stored
from tests.programs import MOVES, every_axis_type


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 0.01), ("int8", 0.015), ("fp8", 0.06)])
def test_against_float64(run, style, recipe, tolerance):
    blocks, x = make_blocks(**STYLES[style]), tokens()
    got = run(stack, jk.quantize_blocks(blocks, recipe) if recipe else blocks, x)
    assert got.dtype == blocks[0].dtype
    assert relative_error(got, expected(blocks, x)) < tolerance


def test_float32_with_unlike_blocks():
    post, pre = make_blocks(2, dtype=F32), make_blocks(2, dtype=F32, post_norm=False)
    blocks = [post[0], pre[0], dataclasses.replace(pre[1], epsilon=0.3, rms=True), post[1]]
    x, bias = tokens("f32"), stored(normal("bias", 1, 2, 70, 70), "f32")
    assert_allclose(stack(blocks, x, bias=bias), expected(blocks, x, bias=bias), atol=2e-5)


@pytest.mark.parametrize("recipe", ["int8", "fp8"])
@pytest.mark.parametrize("how", ["lengths", "padding_mask", "both"])
@pytest.mark.parametrize(("batch", "length"), [(3, 70), (12, 70), (6, 200)])
def test_padding_is_zero_and_its_nan_goes_nowhere(run, recipe, how, batch, length):
    blocks, x = make_blocks(), stored(normal("x", batch, length, 64), "bf16")
    lengths, places = np.resize([length, 11, 0], batch), np.arange(length)
    real = leading = places < lengths[:, None]
    padding = {} if how == "padding_mask" else {"lengths": lengths}
    if how != "lengths":
        padding["padding_mask"] = leading[:, ::-1] & (places % 5 != 0)
        real = padding["padding_mask"] & (leading | (how != "both"))
    got = exact(run(stack, jk.quantize_blocks(blocks, recipe), x.at[~real].set(np.nan), **padding))
    assert not got[~real].any()
    truth = expected(blocks, x, allowed=real[:, None, None, :])
    assert relative_error(got[real], truth[real]) < (0.06 if recipe == "fp8" else 0.015)


def test_packing_keeps_leading_dimensions_vmap_and_the_gradient(monkeypatch):
    blocks, x = make_blocks(2, dtype=F32, is_causal=True), stored(normal("x", 2, 8, 70, 64), "f32")
    real = normal("real", 2, 8, 70) > 0

    def results():
        def f(x, real):
            return jk.transformer_stack(blocks, x, padding_mask=real)

        gradient = jax.grad(lambda x, real: jnp.sin(f(x, real)).sum())
        packs = jk.explain(f, x, real)[0].op == "pack_tokens"
        return packs, [jax.jit(g)(x, real) for g in (f, jax.vmap(f), gradient)]

    packs, packed = results()
    monkeypatch.setattr(layout, "_FEWEST_PACKED", 10**9)
    still_packs, in_place = results()
    assert packs and not still_packs
    assert_allclose(packed, in_place, atol=1e-4)


@every_axis_type
def test_a_sharded_batch_stays_on_its_devices(axis_type):
    blocks, x = jax.device_get(make_blocks(1, dtype=F32)), normal("x", 8, 70, 64).astype(F32)
    real = normal("real", 8, 70) > 0
    mesh = Mesh(jax.devices("cpu"), "batch", axis_types=(axis_type,))
    sharded, mask = jax.device_put((x, real), NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        program = stack.lower(blocks, sharded, padding_mask=mask).compile()
        got = program(blocks, sharded, padding_mask=mask)
    assert not re.search(f"{MOVES}|all-reduce", program.as_text())
    assert_allclose(got, stack(blocks, x, padding_mask=real), atol=2e-5)


def test_a_batch_that_jit_shards_stays_on_its_devices(monkeypatch):
    monkeypatch.undo()
    blocks, x = jax.device_get(make_blocks(1, dtype=F32)), normal("x", 8, 70, 64).astype(F32)
    sharding = NamedSharding(Mesh(jax.devices("cpu"), "batch"), PartitionSpec("batch"))

    def f(x, real):
        return jk.transformer_stack(blocks, x, padding_mask=real, implementation="xla")

    with jax.default_device("cpu"):
        text = jax.jit(f, in_shardings=sharding).lower(x, x[..., 0] > 0).compile().as_text()
    assert not re.search(f"{MOVES}|all-reduce", text)


def test_sequences_do_not_affect_each_other(run):
    blocks, x = jk.quantize_blocks(make_blocks(), "fp8"), tokens()
    wild = x.at[1].multiply(1e4).at[2].set(np.nan)
    np.testing.assert_array_equal(
        exact(run(stack, blocks, wild))[0], exact(run(stack, blocks, x))[0]
    )


def test_segments_are_separate_sequences():
    blocks, x = make_blocks(dtype=F32), tokens("f32")
    ids = np.tile(np.arange(70) >= 30, (3, 1)).astype(int)
    parts = [expected(blocks, part) for part in np.split(x, [30], axis=1)]
    assert_allclose(stack(blocks, x, segment_ids=ids), np.concatenate(parts, 1), atol=2e-5)


def test_a_lone_block(run):
    (block,), x = make_blocks(1), tokens()
    got = run(jk.transformer_block, block.quantize("fp8"), x)
    assert relative_error(got, expected([block], x)) < 0.04


def test_every_parameter_gets_a_gradient():
    def loss(blocks):
        return jnp.sin(jk.transformer_stack(blocks, tokens(), lengths=[70, 5, 9]).astype(F32)).sum()

    for gradient in jax.tree.leaves(jax.jit(jax.grad(loss))(make_blocks(2, dtype=BF16))):
        assert gradient.dtype == F32 and np.isfinite(gradient).all() and gradient.any()


def test_nan_in_another_segment_does_not_reach_the_gradient():
    blocks, x = make_blocks(2, dtype=F32), tokens("f32")[:1, :5]

    def loss(x, ids=None):
        return jnp.sin(stack(blocks, x, segment_ids=ids)[:, :3]).sum()

    packed = jax.grad(loss)(x.at[:, 4].set(np.nan), np.array([[0, 0, 0, 1, 1]]))
    assert_allclose(packed[:, :3], jax.grad(loss)(x[:, :3]), atol=1e-4)


def test_padding_is_harmless_without_epsilon(run):
    blocks, x = make_blocks(1, post_norm=False, epsilon=0), tokens()
    real = np.tile(np.arange(70) < 9, (3, 1))
    got = run(stack, blocks, x, padding_mask=real)
    assert relative_error(got[:, :9], expected(blocks, x[:, :9])) < 0.01
