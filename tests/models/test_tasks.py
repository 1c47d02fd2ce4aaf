import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.models import tiny
from tests.models.tiny import IDS, REAL
from tests.oracles import F32, relative_error

# transformers classifies a sequence by its first column, even where that is padding.
STARTS_REAL = REAL[:, 0]


def comparable(architecture, task):
    return STARTS_REAL if task == tiny.TASKS[0] and architecture != "gpt2" else slice(None)


@pytest.mark.parametrize("task", tiny.TASKS)
@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_float32_matches_transformers(tmp_path, architecture, task):
    model = jk.models.load(tiny.write_classifier(tmp_path, architecture, task), dtype=F32)
    rows = comparable(architecture, task)
    logits = np.asarray(model.logits(*tiny.batch(architecture)))
    assert_allclose(logits[rows], tiny.recorded(architecture, task)[rows], atol=3e-5)
    assert model.head.labels == (("start", "end") if task == tiny.TASKS[2] else ("x", "y", "z"))


@pytest.mark.parametrize("task", tiny.TASKS[:2])
@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 0.03), ("fp8", 0.1)])
def test_low_precision_and_packed(run, tmp_path, architecture, task, recipe, tolerance):
    model = jk.models.load(tiny.write_classifier(tmp_path, architecture, task))
    model = jk.models.quantize(model, recipe) if recipe else model
    logits = run(model.logits, *(np.tile(x, (20, 1)) for x in tiny.batch(architecture)))
    rows, expected = comparable(architecture, task), tiny.recorded(architecture, task)
    assert logits.dtype == F32
    assert relative_error(np.asarray(logits)[-4:][rows], expected[rows]) < tolerance


def test_left_padding_does_not_change_which_token_is_classified(tmp_path):
    model = jk.models.load(tiny.write_classifier(tmp_path, "roberta"), dtype=F32)
    ids = np.array([[2, 5, 6, 3, 1, 1], [1, 1, 2, 5, 6, 3]])
    assert_allclose(*model.logits(ids, ids != 1), atol=1e-5)


def test_gpt2_passes_over_its_padding_id_without_a_mask(tmp_path):
    model = jk.models.load(tiny.write_classifier(tmp_path, "gpt2"), dtype=F32)
    assert_allclose(model.logits(IDS[1:2]), tiny.recorded("gpt2", tiny.TASKS[0])[1:2], atol=3e-5)


def test_an_unknown_id_under_jit_spoils_only_its_own_logits(tmp_path):
    model, ids = jk.models.load(tiny.write_classifier(tmp_path, "distilbert")), IDS.copy()
    ids[0, 3] = 12
    logits = jax.jit(jk.models.Model.logits)(model, ids, REAL)
    assert np.isnan(logits[0]).all()
    assert_array_equal(logits[1:], model.logits(IDS, REAL)[1:])


@pytest.mark.parametrize(
    ("task", "architectures", "message"),
    [
        (tiny.TASKS[0], ["BertForMultipleChoice"], "architectures in config.json.*MultipleChoice"),
        (tiny.TASKS[0], None, "architectures in config.json"),
        (tiny.TASKS[1], ["BertForSequenceClassification"], "no tensor pooler.dense.weight"),
    ],
)
def test_a_head_is_never_guessed(tmp_path, task, architectures, message):
    model = jk.models.load(
        tiny.write_classifier(tmp_path, "bert", task, architectures=architectures)
    )
    with pytest.raises(ValueError, match=message):
        model.logits(IDS)


def test_a_language_head_does_not_stand_in_for_an_unknown_classifier(tmp_path):
    weights = tiny.tensors() | tiny.dense("classifier", 64, 2)
    model = jk.models.load(tiny.write(tmp_path, weights=weights, architectures=["MyClassifier"]))
    with pytest.raises(ValueError, match="MyClassifier"):
        model.logits(IDS)
