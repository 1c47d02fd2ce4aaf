import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.block import SITES
from tests import oracles
from tests.models import tiny
from tests.models.tiny import IDS, REAL, in_place_and_packed, tiled
from tests.oracles import F32, FP8, INT4, exact, relative_error


@pytest.fixture
def model(tmp_path):
    return jk.models.load(tiny.write(tmp_path), dtype=F32)


@in_place_and_packed
def test_activations_are_the_inputs_of_the_matmuls(model, copies):
    ids, real = tiled(IDS, copies), tiled(REAL, copies)
    seen, last = jk.models.activations(model, ids, real), model.blocks[1]
    assert list(seen) == [(layer, site) for layer in range(2) for site in SITES]
    assert all(x.shape[:2] == ids.shape and not exact(x)[~real].any() for x in seen.values())
    allowed = real[:, None, None]
    following = {
        "attention_out": oracles.multihead_attention(
            seen[1, "qkv"], last.qkv.weight, last.qkv.bias, 2, allowed=allowed
        ),
        "mlp_out": oracles.linear(
            seen[1, "mlp_in"], last.mlp_in.weight, last.mlp_in.bias, "gelu_erf"
        ),
    }
    for site, expected in following.items():
        assert_allclose(exact(seen[1, site])[real], expected[real], atol=2e-5)
    hidden = oracles.block(last, seen[1, "qkv"], allowed=allowed)
    assert_allclose(exact(model(ids, real))[real], hidden[real], atol=2e-5)


@in_place_and_packed
def test_a_quantized_site_shows_its_codes(run, tmp_path, copies):
    model, batch = jk.models.load(tiny.write(tmp_path)), (tiled(IDS, copies), tiled(REAL, copies))
    codes = run(jk.models.activations, jk.models.quantize(model, "fp8"), *batch)
    for key, floats in jk.models.activations(model, *batch).items():
        assert codes[key].dtype == FP8 and relative_error(codes[key], floats) < 0.08


def test_compare_finds_the_site_that_does_the_harm(model):
    quantized = jk.models.quantize(model, jk.Recipe(layers={1: jk.Recipe({"attention_out": INT4})}))
    report = jk.models.compare(model, quantized, IDS, REAL)
    assert [(s.layer, s.site) for s in report if s.own_error > 1e-5] == [(1, "attention_out")]
    assert [(s.layer, s.site) for s in report if s.error > 1e-5] == [(1, "mlp_in"), (1, "mlp_out")]
    assert_allclose(report.error, relative_error(quantized(IDS, REAL), model(IDS, REAL)), rtol=1e-3)
    lines = repr(report).splitlines()
    assert len(lines) == 10 and f"{report[5].own_error:.2%}" in lines[6]
    assert f"<td>{report.error:.2%}</td>" in report._repr_html_()


def test_compare_sees_through_smoothing(model):
    smoothed = jk.models.quantize(model, "int8", calibration=(IDS, REAL))
    errors = np.array([site[2:] for site in jk.models.compare(model, smoothed, IDS, REAL)])
    assert errors.min() > 0.001 and errors.max() < 0.03


def test_compare_needs_like_models(model):
    with pytest.raises(ValueError, match="quantized must have the blocks of"):
        jk.models.compare(model, dataclasses.replace(model, blocks=model.blocks[:1]), IDS)
    with pytest.raises(TypeError, match="quantized must be a Model"):
        jk.models.compare(model, IDS, REAL)
