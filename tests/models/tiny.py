"""Generated checkpoints. Run as a module, it records what `transformers` gives for them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_RECORDED = Path(__file__).with_name("tiny_outputs.npz")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "sat", "on", "a", "mat", "##s", "[MASK]"]
_ENCODER = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 16,
}
_GPT2 = {"vocab_size": len(WORDS), "n_embd": 64, "n_layer": 2, "n_head": 2, "n_inner": 96}
CONFIGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1, "hidden_act": "relu", "layer_norm_eps": 1e-5},
    "gpt2": _GPT2 | {"n_positions": 16},
}
# Padding on the right, on the left and in holes. RoBERTa's padding id, 1, is real and padding too.
IDS = np.array(
    [
        [2, 4, 5, 6, 3, 8, 9, 3],
        [2, 5, 10, 3, 0, 0, 0, 0],
        [0, 0, 2, 7, 0, 8, 9, 3],
        [1, 1, 2, 7, 1, 8, 9, 3],
    ]
)
REAL = IDS != 0
REAL[3, :2] = False
TYPES = np.array([[0] * 5 + [1] * 3, *[[0] * 8] * 3])


def batch(architecture):
    return IDS, REAL, TYPES * (architecture == "bert")


def recorded(architecture, output="hidden"):
    return np.load(_RECORDED)[f"{architecture}.{output}"]


def _encoder_shapes(architecture):
    """Those of lone tensors, and of the weights of modules that have a bias too."""
    tables = {"word": len(WORDS), "position": 16, "token_type": 2 if architecture == "bert" else 1}
    lone = {f"embeddings.{name}_embeddings.weight": (rows, 64) for name, rows in tables.items()}
    modules = {"embeddings.LayerNorm": (64,)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            modules[f"{layer}.attention.{name}"] = (64, 64)
        modules[f"{layer}.intermediate.dense"] = (96, 64)
        modules[f"{layer}.output.dense"] = (64, 96)
        for name in ("attention.output", "output"):
            modules[f"{layer}.{name}.LayerNorm"] = (64,)
    lone, modules = ({f"{architecture}.{k}": v for k, v in d.items()} for d in (lone, modules))
    head, dense, norm = {
        "bert": ("cls.predictions", "transform.dense", "transform.LayerNorm"),
        "roberta": ("lm_head", "dense", "layer_norm"),
    }[architecture]
    modules |= {f"{head}.{dense}": (64, 64), f"{head}.{norm}": (64,)}
    return lone | {f"{head}.bias": (len(WORDS),)}, modules


def _gpt2_shapes():
    layer = {"ln_1": (64,), "attn.c_attn": (64, 192), "attn.c_proj": (64, 64)}
    layer |= {"ln_2": (64,), "mlp.c_fc": (64, 96), "mlp.c_proj": (96, 64)}
    modules = {f"h.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    return {"wte.weight": (len(WORDS), 64), "wpe.weight": (16, 64)}, modules | {"ln_f": (64,)}


def tensors(architecture="bert"):
    shapes, modules = _gpt2_shapes() if architecture == "gpt2" else _encoder_shapes(architecture)
    for name, shape in modules.items():
        outputs = shape[-1] if architecture == "gpt2" else shape[0]
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (outputs,)}
    random = np.random.RandomState(0)  # Unlike default_rng, its stream never changes.

    def tensor(name, shape):
        is_gamma = len(shape) == 1 and name.endswith("weight")
        deviation = 1 if name == "wpe.weight" else 0.1  # BERT's first norm gives the same size.
        return (is_gamma + deviation * random.randn(*shape)).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def _tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 11, "content": "[MASK]", "special": True, **flags}],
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


def write(folder, architecture="bert", weights=None, **config):
    config = {"model_type": architecture} | CONFIGS[architecture] | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    save_file(weights or tensors(architecture), folder / "model.safetensors")
    return folder


def _from_transformers(architecture):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

    ids, real, types = (torch.tensor(x).long() for x in batch(architecture))
    options = {"token_type_ids": types} if architecture == "bert" else {}
    kind = AutoModelForCausalLM if architecture == "gpt2" else AutoModelForMaskedLM
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = kind.from_pretrained(write(Path(folder), architecture))
        output = model(ids, attention_mask=real, output_hidden_states=True, **options)
    outputs = {"hidden": output.hidden_states[-1], "logits": output.logits}
    return {f"{architecture}.{name}": x.numpy() * REAL[..., None] for name, x in outputs.items()}


if __name__ == "__main__":
    np.savez(_RECORDED, **{k: v for name in CONFIGS for k, v in _from_transformers(name).items()})
