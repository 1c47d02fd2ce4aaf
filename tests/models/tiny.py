"""Generated checkpoints of each architecture and task."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("tiny_outputs.npz")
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
_DISTILBERT = {"dim": 64, "n_layers": 2, "n_heads": 2, "hidden_dim": 96}
CONFIGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1, "hidden_act": "relu", "layer_norm_eps": 1e-5},
    "gpt2": _GPT2 | {"n_positions": 16},
    "distilbert": _DISTILBERT | {"vocab_size": len(WORDS), "max_position_embeddings": 16},
}
CLASSES = {"bert": "Bert", "roberta": "Roberta", "gpt2": "GPT2", "distilbert": "DistilBert"}
TASKS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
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
    return np.load(RECORDED)[f"{architecture}.{output}"]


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


def _distilbert_shapes():
    layer = {f"attention.{name}_lin": (64, 64) for name in ("q", "k", "v", "out")}
    layer |= {"sa_layer_norm": (64,), "ffn.lin1": (96, 64), "ffn.lin2": (64, 96)}
    layer |= {"output_layer_norm": (64,)}
    modules = {f"transformer.layer.{i}.{k}": v for i in range(2) for k, v in layer.items()}
    modules = {f"distilbert.{k}": v for k, v in (modules | {"embeddings.LayerNorm": (64,)}).items()}
    tables = {"word": len(WORDS), "position": 16}
    lone = {f"distilbert.embeddings.{k}_embeddings.weight": (n, 64) for k, n in tables.items()}
    head = {"vocab_transform": (64, 64), "vocab_layer_norm": (64,)}
    return lone | {"vocab_projector.bias": (len(WORDS),)}, modules | head


def tensors(architecture="bert"):
    own = {"gpt2": _gpt2_shapes, "distilbert": _distilbert_shapes}
    shapes, modules = own[architecture]() if architecture in own else _encoder_shapes(architecture)
    for name, shape in modules.items():
        outputs = shape[-1] if architecture == "gpt2" else shape[0]
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (outputs,)}
    random = np.random.RandomState(0)  # Unlike default_rng, its stream never changes.

    def tensor(name, shape):
        is_gamma = len(shape) == 1 and name.endswith("weight")
        deviation = 1 if name == "wpe.weight" else 0.1  # BERT's first norm gives the same size.
        return (is_gamma + deviation * random.randn(*shape)).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def tokenizer():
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
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))
    save_file(weights or tensors(architecture), folder / "model.safetensors")
    return folder


def dense(name, inputs, outputs):
    random = np.random.RandomState(len(name))
    weight, bias = (0.3 * random.randn(*shape) for shape in ((outputs, inputs), (outputs,)))
    return {f"{name}.weight": np.float32(weight), f"{name}.bias": np.float32(bias)}


def write_classifier(folder, architecture="bert", task=TASKS[0], labels=3, **config):
    first, last = {
        "bert": ("bert.pooler.dense", "classifier"),
        "roberta": ("classifier.dense", "classifier.out_proj"),
        "distilbert": ("pre_classifier", "classifier"),
        "gpt2": (None, "score"),
    }[architecture]
    if task == "SequenceClassification":
        head = dense(last, 64, labels) | (dense(first, 64, 64) if first else {})
        head.pop("score.bias", None)
    elif task == "TokenClassification":
        head = dense("classifier", 64, labels)
    else:
        head, labels = dense("qa_outputs", 64, 2), 2
    weights = tensors(architecture)
    if architecture != "gpt2":
        weights = {name: x for name, x in weights.items() if name.startswith(architecture)}
    config = {
        "architectures": [f"{CLASSES[architecture]}For{task}"],
        "id2label": dict(enumerate("xyz"[:labels])),
        "pad_token_id": int(architecture == "roberta"),
    } | config
    return write(folder, architecture, weights | head, **config)


every_architecture = pytest.mark.parametrize("architecture", CONFIGS)
# With this many copies of the recorded batch, its tokens are packed.
in_place_and_packed = pytest.mark.parametrize("copies", [1, 20])


def tiled(x, copies):
    return np.concatenate([x] * copies)
