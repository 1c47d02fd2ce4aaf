import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.models import tiny
from tests.models.tiny import IDS, REAL, TYPES, every_architecture, in_place_and_packed, tiled
from tests.oracles import BF16, F32, exact, relative_error
from tests.programs import handlers_in, lowered_for_cuda


@every_architecture
def test_packed_float32_matches_transformers(tmp_path, architecture):
    model = jk.models.load(tiny.write(tmp_path, architecture), dtype=F32)
    batch = [tiled(x, 20) for x in tiny.batch(architecture)]
    assert jk.explain(model, *batch)[0].op == "pack_tokens"
    assert_allclose(model(*batch), tiled(tiny.recorded(architecture), 20), atol=2e-5)
    assert_allclose(
        model.logits(*batch), tiled(tiny.recorded(architecture, "logits"), 20), atol=2e-5
    )


@every_architecture
@in_place_and_packed
@pytest.mark.parametrize(
    ("recipe", "tolerance"), [(None, 0.01), ("int8", 0.015), ("fp8", 0.06), ("mixed", 0.05)]
)
def test_low_precision(run, tmp_path, architecture, copies, recipe, tolerance):
    model = jk.models.load(str(tiny.write(tmp_path, architecture)))
    assert model.words.dtype == model.blocks[0].qkv.weight.dtype == F32
    if recipe:
        model = jk.models.quantize(model, recipe, calibration=(IDS[:, ::-1], None))
    batch = [tiled(x, copies) for x in tiny.batch(architecture)]
    for f, output, dtype in ((model, "hidden", BF16), (model.logits, "logits", F32)):
        got = run(f, *batch)
        assert got.dtype == dtype and not exact(got)[~batch[1]].any()
        assert relative_error(got, tiled(tiny.recorded(architecture, output), copies)) < tolerance


@every_architecture
def test_one_program_serves_every_mask(run, tmp_path, architecture):
    model = jk.models.quantize(jk.models.load(tiny.write(tmp_path, architecture)), "int8")
    random, traces = np.random.default_rng(0), []

    def f(model, ids, real, implementation):
        traces.append(ids)
        return model(ids, real, implementation=implementation)

    f, ids = jax.jit(f, static_argnames="implementation"), random.integers(12, size=(50, 13))
    for share in (0, 0.1, 0.6, 1):
        real = random.random(ids.shape) < share
        got = exact(run(f, model, ids, real))
        alone = np.concatenate(
            [exact(model(ids[i : i + 10], real[i : i + 10])) for i in range(0, 50, 10)]
        )
        assert not got[~real].any() and np.linalg.norm(got - alone) <= 0.015 * np.linalg.norm(alone)
    assert len(traces) == 1


@in_place_and_packed
def test_a_padding_row_of_nan_goes_nowhere(run, folder, copies):
    model, batch = jk.models.load(folder), (tiled(IDS, copies), tiled(REAL, copies))
    spoiled = dataclasses.replace(model, words=model.words.at[0].set(jnp.nan))
    assert_array_equal(exact(run(spoiled, *batch)), exact(run(model, *batch)))


@every_architecture
def test_a_quantized_model_lowers_to_kernels_that_read_few_arrays(kernels, tmp_path, architecture):
    model = jk.models.quantize(jk.models.load(tiny.write(tmp_path, architecture)), "fp8")
    batch = tiled(IDS, 20), tiled(REAL, 20)
    steps = jk.explain(model, *batch, platform="cuda")
    assert [step.implementation for step in steps] == ["cuda"] * (4 + 4 * len(model.blocks))
    text = lowered_for_cuda(jk.models.Model.__call__, model, *batch)
    assert set(handlers_in(text)) == {"pack_tokens", "chain"}
    assert not re.search(r"stablehlo\.slice.*f8", text)
    assert len(jax.tree.leaves(model.blocks)) == 20


def test_every_weight_gets_a_gradient_through_packing(folder):
    def loss(model):
        return jnp.sin(model.logits(*(tiled(x, 20) for x in (IDS, REAL, TYPES)))).sum()

    for gradient in jax.tree.leaves(jax.jit(jax.grad(loss))(jk.models.load(folder))):
        assert gradient.dtype == F32 and np.isfinite(gradient).all() and gradient.any()


@in_place_and_packed
def test_unknown_ids_raise_or_poison_only_their_sequence(folder, copies):
    model, ids, real = jk.models.load(folder), tiled(IDS, copies), tiled(REAL, copies)
    ids[0, 2], ids[1, -1] = 12, -100  # The second is padding.
    with pytest.raises(ValueError, match="ids must be from 0 to 11, got 12"):
        model(ids, real)
    with pytest.raises(ValueError, match="token_types must be from 0 to 1"):
        model(IDS, REAL, TYPES * 2)
    hidden = exact(jax.jit(lambda model, ids: model(ids, real))(model, ids))
    assert np.isnan(hidden[0]).all()
    assert_array_equal(hidden[1:], exact(model(tiled(IDS, copies), real))[1:])


def test_more_tokens_than_positions(folder):
    with pytest.raises(ValueError, match="only 16 positions"):
        jk.models.load(folder)(np.ones((1, 17), int))
