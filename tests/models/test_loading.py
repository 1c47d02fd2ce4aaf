import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import jaxkern as jk
from tests.models import tiny
from tests.models.tiny import IDS, REAL, TYPES, every_architecture
from tests.oracles import BF16, F16, F32, FP8


def assert_matches_transformers(folder, architecture="bert", atol=2e-5):
    model, batch = jk.models.load(folder, dtype=F32), tiny.batch(architecture)
    assert_allclose(model(*batch), tiny.recorded(architecture), atol=atol)
    assert_allclose(model.logits(*batch), tiny.recorded(architecture, "logits"), atol=atol)


@every_architecture
def test_float32_matches_transformers(tmp_path, architecture):
    assert_matches_transformers(tiny.write(tmp_path, architecture), architecture)


def test_xlm_roberta_is_roberta(tmp_path):
    assert_matches_transformers(
        tiny.write(tmp_path, "roberta", model_type="xlm-roberta"), "roberta"
    )


TIED = {
    "bert": ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    "roberta": ("roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"),
    "gpt2": ("wte.weight", "lm_head.weight"),
    "distilbert": ("distilbert.embeddings.word_embeddings.weight", "vocab_projector.weight"),
}


@every_architecture
def test_tied_weights_stored_twice_or_only_as_the_decoder(tmp_path, architecture):
    (words, decoder), weights = TIED[architecture], tiny.tensors(architecture)
    weights[decoder] = weights[words].copy()
    assert jk.models.load(tiny.write(tmp_path, architecture, weights)).head.weight is None
    del weights[words]
    assert_matches_transformers(tiny.write(tmp_path, architecture, weights), architecture)


@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_of_its_own_is_used(tmp_path, tied):
    weights = {f"transformer.{name}": tensor for name, tensor in tiny.tensors("gpt2").items()}
    weights["lm_head.weight"] = -weights["transformer.wte.weight"]
    folder = tiny.write(tmp_path, "gpt2", weights, tie_word_embeddings=tied)
    logits = jk.models.load(folder, dtype=F32).logits(IDS, REAL)
    assert_allclose(logits, -tiny.recorded("gpt2", "logits"), atol=2e-5)


@pytest.mark.parametrize(
    ("config", "bias", "message"),
    [
        ({"tie_word_embeddings": False}, np.zeros(12), "no tensor cls.predictions.decoder.weight"),
        ({}, np.zeros(11), "cls.predictions.bias must have shape"),
    ],
)
def test_a_damaged_head_is_never_made_up_and_leaves_the_encoder(tmp_path, config, bias, message):
    weights = tiny.tensors() | {"cls.predictions.bias": bias}
    model = jk.models.load(tiny.write(tmp_path, weights=weights, **config), dtype=F32)
    assert_allclose(model(IDS, REAL, TYPES), tiny.recorded("bert"), atol=2e-5)
    with pytest.raises(ValueError, match=message):
        model.logits(IDS)


@pytest.mark.parametrize(("architecture", "extra"), [("bert", "pooler"), ("gpt2", "score.weight")])
def test_without_a_language_model_head(tmp_path, architecture, extra):
    weights = {k.removeprefix("bert."): v for k, v in tiny.tensors(architecture).items()}
    weights = {k: v for k, v in weights.items() if not k.startswith("cls")} | {extra: np.ones(2)}
    model = jk.models.load(tiny.write(tmp_path, architecture, weights), dtype=F32)
    assert_allclose(model(*tiny.batch(architecture)), tiny.recorded(architecture), atol=2e-5)
    with pytest.raises(
        ValueError, match=r"no head: (the checkpoint has no tensor cls|architectures)"
    ):
        model.logits(IDS)


def test_one_small_step_changes_the_weights(folder):
    model = jk.models.load(folder)
    for old, new in zip(
        *map(jax.tree.leaves, (model, jax.tree.map(lambda w: w - 2e-5, model))), strict=True
    ):
        assert (old != new).all()


def test_old_names_and_shards(folder):
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tiny.tensors().items()
    }
    shards = {name: f"model-0000{i % 2}-of-00002.safetensors" for i, name in enumerate(renamed)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in renamed.items() if shards[k] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("dtype", "atol"), [(F16, 0.005), (BF16, 0.04)])
def test_16_bit_checkpoints(tmp_path, dtype, atol):
    weights = {name: tensor.astype(dtype) for name, tensor in tiny.tensors().items()}
    assert_matches_transformers(tiny.write(tmp_path, weights=weights), atol=atol)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    assert_array_equal(jk.models.load(folder).tokenize("cat")[0], [[2, 5, 3]])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "model_type.*'t5'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"num_hidden_layers": 3}, "no tensor encoder.layer.2"),
        ({"intermediate_size": 128}, r"intermediate.dense.weight must have shape \(128, 64\)"),
    ],
)
def test_a_config_that_would_change_the_result(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        jk.models.load(tiny.write(tmp_path, **config))


@pytest.mark.parametrize(
    "config",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"is_causal": False},
    ],
)
def test_a_gpt2_config_that_would_change_the_result(tmp_path, config):
    with pytest.raises(ValueError, match=next(iter(config))):
        jk.models.load(tiny.write(tmp_path, "gpt2", **config))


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


def test_other_names_for_settings(tmp_path):
    assert_matches_transformers(
        tiny.write(tmp_path, "gpt2", n_head=4, num_attention_heads=2), "gpt2"
    )


def test_a_float8_checkpoint(tmp_path):
    weights = {name: x.astype(FP8) for name, x in tiny.tensors().items()}
    with pytest.raises(ValueError, match="F8_E4M3, so already quantized"):
        jk.models.load(tiny.write(tmp_path, weights=weights))


def test_an_adapter_is_not_left_out(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="merge it"):
        jk.models.load(folder)
