"""The programs in examples/."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose

import jaxkern as jk
from examples import megatron, train_gpt
from tests.blocks import make_blocks, stack
from tests.oracles import F32, grouped, normal, relative_error

X = normal("x", 4, 10, 64).astype(F32)
INT4_WEIGHTS = jk.Recipe(grouped("int4-asymmetric", 32))


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield Mesh(np.reshape(jax.devices("cpu"), (2, 2)), (megatron.BATCH, megatron.MODEL))


def in_parallel(block, mesh):
    return megatron.parallel_block(megatron.regrouped(block, 2), X, mesh)


@pytest.mark.parametrize("post_norm", [True, False])
def test_a_split_block_and_its_gradient_are_those_of_one_device(mesh, post_norm):
    (block,) = make_blocks(1, post_norm=post_norm, is_causal=not post_norm, dtype=F32)
    (got, ours), (expected, theirs) = (
        jax.vjp(f, block) for f in (lambda b: in_parallel(b, mesh), lambda b: stack([b], X))
    )
    assert_allclose(got, expected, atol=1e-5)
    for a, b in zip(*(jax.tree.leaves(pull(jnp.sin(X))) for pull in (ours, theirs)), strict=True):
        assert relative_error(a, b) < 1e-5


@pytest.mark.parametrize("post_norm", [True, False])
@pytest.mark.parametrize("recipe", ["fp8", "int8", "mixed", INT4_WEIGHTS])
def test_a_split_quantized_block_loses_no_more_and_has_two_all_reduces(mesh, recipe, post_norm):
    (floats,) = make_blocks(1, post_norm=post_norm, dtype=F32)
    block, truth = floats.quantize(recipe, calibration=X), stack([floats], X)
    on_one = relative_error(stack([block], X), truth)
    assert relative_error(in_parallel(block, mesh), truth) < 1.05 * on_one
    text = megatron.parallel_block.lower(block, X, mesh).compile().as_text()
    assert re.findall(r" (all-[a-z-]+|collective-[a-z-]+)\(", text) == ["all-reduce"] * 2


def test_shards_that_do_not_fit_the_block():
    (block,) = make_blocks(1)
    with pytest.raises(ValueError, match="must divide the 2 heads"):
        megatron.regrouped(block, 4)
    with pytest.raises(ValueError, match="would cut its groups"):
        megatron.regrouped(block.quantize(jk.Recipe(grouped("int8", 48))), 2)


def test_each_way_of_training_learns_a_repeating_text(tmp_path, capsys):
    (tmp_path / "text").write_text("the cat sat on the mat\n" * 100)
    with jax.default_device(jax.devices("cpu")[0]):
        sizes = "--steps=120 --layers=3 --hidden=32 --length=4 --batch=16"
        train_gpt.main([str(tmp_path / "text"), *sizes.split()])
    last_reports = re.findall(r"(?m)^ +120 .* (\S+) +(\S+)$", capsys.readouterr().out)
    # Letter frequencies alone give 2.1.
    assert len(last_reports) == 3 and np.array(last_reports, float).max() < 1.5


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "at least 1290 bytes"), ("é".encode("utf-16"), "not UTF-8")]
)
def test_a_text_that_cannot_be_trained_on(tmp_path, capsys, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        train_gpt.main([str(tmp_path / "text")])
    assert message in capsys.readouterr().err
