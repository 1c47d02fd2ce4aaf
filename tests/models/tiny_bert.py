"""A generated BERT checkpoint. Run as a module, it records what `transformers` gives for it."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("tiny_bert_hidden.npy")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "sat", "on", "a", "mat", "##s", "cafe"]
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 16,
    "hidden_act": "gelu",
}
IDS = np.array([[2, 4, 5, 6, 3, 8, 9, 3], [2, 5, 10, 3, 0, 0, 0, 0], [0, 0, 2, 7, 0, 8, 9, 3]])
REAL = IDS != 0
TYPES = np.array([[0] * 5 + [1] * 3, [0] * 8, [0] * 8])


def tensors():
    shapes = {
        "embeddings.word_embeddings.weight": (len(WORDS), 64),
        "embeddings.position_embeddings.weight": (16, 64),
        "embeddings.token_type_embeddings.weight": (2, 64),
    }
    modules = {"embeddings.LayerNorm": (64,)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            modules[f"{layer}.attention.{name}"] = (64, 64)
        modules[f"{layer}.intermediate.dense"] = (96, 64)
        modules[f"{layer}.output.dense"] = (64, 96)
        modules[f"{layer}.attention.output.LayerNorm"] = modules[f"{layer}.output.LayerNorm"] = (
            64,
        )
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.RandomState(0)  # Unlike default_rng, its stream never changes.
    return {
        name: (name.endswith("Norm.weight") + 0.1 * random.randn(*shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def _tokenizer():
    return {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: i for i, word in enumerate(WORDS)},
        },
    }


def write(folder, weights=None, **config):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    save_file(weights or tensors(), folder / "model.safetensors")
    return folder


if __name__ == "__main__":
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.BertModel.from_pretrained(write(Path(folder)), add_pooling_layer=False)
        output = model(*(torch.tensor(x).long() for x in (IDS, REAL, TYPES)))
        np.save(RECORDED, output.last_hidden_state.numpy() * REAL[..., None])
