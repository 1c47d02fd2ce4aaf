import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern import dispatch
from jaxkern.block import SITES
from tests.models import tiny
from tests.models.tiny import IDS, REAL
from tests.oracles import BF16, F32, FP8, INT4, INT8, relative_error

TEXTS = ["the cat sat on a mat", "cats", "", "a mat " * 20]


@pytest.fixture
def model(tmp_path):
    return jk.models.load(tiny.write(tmp_path))


def factors(model):
    formats = (getattr(block, site).input_format for block in model.blocks for site in SITES)
    return np.concatenate([fmt.premultiply for fmt in formats])


@pytest.mark.parametrize(
    ("capability", "dtype"), [(None, FP8), ((8, 0), INT8), ((8, 9), FP8), ((9, 0), FP8)]
)
def test_the_default_recipe_suits_the_card(model, monkeypatch, capability, dtype):
    def quantize_blocks(blocks, recipe, **options):
        raise LookupError(jk.Recipe.named(recipe).weights)

    monkeypatch.setattr(jk.models.quantizing, "quantize_blocks", quantize_blocks)
    monkeypatch.setattr(dispatch, "platform_of", lambda _: "cuda" if capability else "cpu")
    monkeypatch.setattr(dispatch, "local_card", lambda: dispatch.Card(capability, 100))
    with jk.plan_for(None), pytest.raises(LookupError) as chosen:
        jk.models.quantize(model)
    assert chosen.value.args == (dtype,)


def test_fp8_has_only_static_scales_and_ignores_calibration(model):
    quantized = jk.models.quantize(model, "fp8", calibration=TEXTS)
    formats = [getattr(block, site).input_format for block in quantized.blocks for site in SITES]
    assert all(fmt.scale is not None and fmt.premultiply is None for fmt in formats)


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_texts_calibrate_as_their_tokens_do(tmp_path, architecture):
    model = jk.models.load(tiny.write(tmp_path, architecture), dtype=F32)
    batch = model.tokenize(TEXTS)
    halves = [[x[:2] for x in batch], [x[2:] for x in batch[:2]]]
    expected = factors(jk.models.quantize(model, "int8", calibration=batch))
    for calibration in (TEXTS, iter(TEXTS), np.array(TEXTS), halves, iter(halves), list(batch[:2])):
        got = factors(jk.models.quantize(model, "int8", calibration=calibration))
        assert_allclose(got, expected, rtol=1e-4)
    one = [factors(jk.models.quantize(model, "int8", calibration=c)) for c in ("a cat", ["a cat"])]
    assert_allclose(*one)


def test_pairs_calibrate_with_their_token_types(tmp_path):
    model = jk.models.load(tiny.write(tmp_path), dtype=F32)
    forms = list(zip(TEXTS, TEXTS[::-1], strict=True)), model.tokenize(TEXTS, TEXTS[::-1])
    got, expected = (factors(jk.models.quantize(model, "int8", calibration=c)) for c in forms)
    assert_allclose(got, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "calibration is needed"),
        ([], "at least one real token"),
        ([IDS, IDS], "values other than 0 and 1"),
        ({"input_ids": IDS}, "calibration must hold"),
        (["a cat", None], "hold strings"),
        ([("a", "cat"), "at"], "hold strings"),
        ((IDS, REAL.astype(F32)), "padding_mask must be boolean"),
        ([[2, 5], [2, 5, 3]], "a batch in calibration must be"),
        ((IDS + 5, REAL), "ids must be from 0 to 11"),
    ],
)
def test_calibration_that_does_not_fit(model, calibration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.models.quantize(model, "mixed", calibration=calibration)


@pytest.mark.parametrize(("architecture", "dtype"), [("bert", BF16), ("gpt2", F32)])
def test_a_tied_table_keeps_what_its_head_needs(tmp_path, architecture, dtype):
    model = jk.models.quantize(jk.models.load(tiny.write(tmp_path, architecture)), "fp8")
    assert model.words.dtype == dtype and model.head.weight is None


@pytest.mark.parametrize(("architecture", "dtype"), [("bert", BF16), ("gpt2", F32)])
def test_a_quantized_table_leaves_the_head_in_floats(run, tmp_path, architecture, dtype):
    recipe = dataclasses.replace(jk.Recipe.named("int8"), embedding=INT8)
    model = jk.models.quantize(jk.models.load(tiny.write(tmp_path, architecture)), recipe)
    assert (model.words.dtype, model.head.weight.dtype) == (INT8, dtype)
    logits = run(model.logits, *tiny.batch(architecture))
    assert relative_error(logits, tiny.recorded(architecture, "logits")) < 0.02
    with pytest.raises(ValueError, match="already quantized"):
        jk.models.quantize(model)


def test_int4_weights_stack(model):
    recipe = jk.Recipe(jk.Format(INT4, group_size=32, symmetric=False))
    stacked = jk.models.quantize(model, recipe)
    listed = dataclasses.replace(stacked, blocks=jk.quantize_blocks(model.blocks, recipe))
    assert relative_error(stacked(IDS, REAL), listed(IDS, REAL)) < 0.005


def test_quantizing_can_be_traced(model):
    quantized = jax.jit(lambda model: jk.models.quantize(model, "fp8"))(model)
    assert relative_error(quantized(*tiny.batch("bert")), tiny.recorded("bert")) < 0.06
