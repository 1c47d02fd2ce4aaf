import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import jaxkern as jk
from tests.models import tiny_bert
from tests.models.tiny_bert import IDS, REAL, RECORDED, TYPES
from tests.oracles import BF16, F16, F32, exact, relative_error


@pytest.fixture
def folder(tmp_path):
    return tiny_bert.write(tmp_path)


def assert_matches_transformers(folder, atol=2e-5):
    hidden = jk.models.load(folder, dtype=F32)(IDS, REAL, TYPES)
    assert_allclose(hidden, np.load(RECORDED), atol=atol)


def test_float32_matches_transformers(folder):
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 0.01), ("int8", 0.015), ("fp8", 0.06)])
def test_low_precision(run, folder, recipe, tolerance):
    model = jk.models.load(str(folder))
    assert model.words.dtype == model.blocks[0].qkv.weight.dtype == F32
    if recipe:
        model = jk.models.quantize(model, recipe)
    hidden = run(
        jax.jit(jk.models.Model.__call__, static_argnames="implementation"), model, IDS, REAL, TYPES
    )
    assert hidden.dtype == BF16 and not exact(hidden)[~REAL].any()
    assert relative_error(hidden, np.load(RECORDED)) < tolerance


def test_fp8_has_only_static_scales(folder):
    model = jk.models.quantize(jk.models.load(folder))
    assert model.blocks[0].qkv.input_format.scale is not None and model.words.dtype == BF16


def test_old_names_a_prefix_and_shards(folder):
    renamed = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tiny_bert.tensors().items()
    }
    shards = {name: f"model-0000{i % 2}-of-00002.safetensors" for i, name in enumerate(renamed)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in renamed.items() if shards[k] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("dtype", "atol"), [(F16, 0.005), (BF16, 0.04)])
def test_16_bit_checkpoints(tmp_path, dtype, atol):
    weights = {name: tensor.astype(dtype) for name, tensor in tiny_bert.tensors().items()}
    assert_matches_transformers(tiny_bert.write(tmp_path, weights), atol)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    assert_array_equal(jk.models.load(folder).tokenize("cat")[0], [[2, 5, 3]])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "roberta"}, "model_type.*'roberta'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"num_hidden_layers": 3}, "no tensor encoder.layer.2"),
        ({"intermediate_size": 128}, r"intermediate.dense.weight must have shape \(128, 64\)"),
    ],
)
def test_a_config_that_would_change_the_result(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        jk.models.load(tiny_bert.write(tmp_path, **config))


def test_damaged_and_missing_files(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        jk.models.load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        jk.models.load(folder)
    with pytest.raises(FileNotFoundError, match="no folder"):
        jk.models.load(folder / "elsewhere")


def test_unknown_ids_raise_or_poison_only_their_sequence(folder):
    model, ids = jk.models.load(folder), IDS.copy()
    ids[0, 2], ids[1, -1] = 12, -100  # The second is padding.
    with pytest.raises(ValueError, match="ids must be from 0 to 11, got 12"):
        model(ids, REAL)
    with pytest.raises(ValueError, match="token_types must be from 0 to 1"):
        model(IDS, REAL, TYPES * 2)
    hidden = exact(jax.jit(lambda model, ids: model(ids, REAL))(model, ids))
    assert np.isnan(hidden[0]).all()
    assert_array_equal(hidden[1:], exact(model(IDS, REAL))[1:])


def test_more_tokens_than_positions(folder):
    with pytest.raises(ValueError, match="only 16 positions"):
        jk.models.load(folder)(np.ones((1, 17), int))


def test_tokenize(folder):
    model = jk.models.load(folder)
    ids, real, types = model.tokenize(["The cat sat", "cats"], ["a mat", ""])
    assert_array_equal(ids, [IDS[0], [2, 5, 10, 3, 3, 0, 0, 0]])
    assert_array_equal(real, ids != 0)
    assert_array_equal(types, [TYPES[0], [0, 0, 0, 0, 1, 0, 0, 0]])
    assert model.tokenize([])[0].shape[0] == 0


def test_the_length_limit_is_the_models_and_not_that_of_tokenizer_json(folder):
    assert jk.models.load(folder).tokenize("cat " * 50)[0].shape == (1, 16)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    assert_array_equal(jk.models.load(folder).tokenize("cat " * 50)[0], [[2, *[5] * 8, 3]])
