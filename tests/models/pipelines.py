"""Generated folders of sentence-transformers."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.models import tiny

TEXTS = ["The cat sat on a mat", "cats", "", "a mat " * 20, "on the dog"]
PAIRS = [*zip(TEXTS, TEXTS[::-1], strict=True), ("a cat " * 9, "the mats " * 9)]
_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_PROMPTS = {"prompts": {"query": "the cat ", "passage": "a "}, "default_prompt_name": "query"}


def pooling(**config):
    return "Pooling", {"word_embedding_dimension": 64, **config}, None


def dense(inputs, outputs, activation=None, **config):
    config = {"in_features": inputs, "out_features": outputs, **config}
    if activation:
        config["activation_function"] = f"torch.nn.{activation}"
    weights = tiny.dense("linear", inputs, outputs)
    if config.get("bias") is False:
        del weights["linear.bias"]
    return "Dense", config, weights


NORMALIZE = "Normalize", None, None
_NORM = {"norm.weight": np.linspace(1, 2, 8, dtype="f4"), "norm.bias": np.ones(8, "f4")}
# Each has the modules after the transformer, and config_sentence_transformers.json.
EMBEDDERS = {
    "normalized": ([pooling(pooling_mode_mean_tokens=True), NORMALIZE], {}),
    "flags": ([pooling(pooling_mode_max_tokens=True, pooling_mode_cls_token=True)], {}),
    "modes": ([pooling(pooling_mode=_MODES[::-1])], {}),
    "dense": ([pooling(pooling_mode="cls"), dense(64, 24), NORMALIZE], {"truncate_dim": 10}),
    "deep": (
        [
            pooling(pooling_mode=["mean", "max"]),
            dense(128, 16, "GELU"),
            ("Dropout", {"dropout": 0.5}, None),
            dense(16, 8, "Identity", bias=False),
            ("LayerNorm", {"dimension": 8}, _NORM),
        ],
        {},
    ),
    "prompted": ([pooling()], _PROMPTS),
    "prompt left out": ([pooling(pooling_mode=_MODES, include_prompt=False)], _PROMPTS),
}
_CROSS = {"model_type": "CrossEncoder"}
# Each has the options of `write_classifier`, then the same two.
SCORERS = {
    "sigmoid": ({"labels": 1}, None, {}),
    "labels": ({}, None, {}),
    "old key": (
        {"labels": 1, "sbert_ce_default_activation_function": "torch.nn.Identity"},
        None,
        {},
    ),
    "newer key": ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, None, {}),
    "own file": ({"labels": 1}, [], _CROSS | _PROMPTS | {"activation_fn": "torch.nn.Identity"}),
    "modules": (None, [pooling(), dense(64, 1, "Identity", module_output_name="scores")], _CROSS),
}


def _dump(path, content):
    path.write_text(json.dumps(content))


def add_modules(folder, modules, settings=None, transformer=""):
    listing = [(transformer, "Transformer")]
    for index, (kind, config, weights) in enumerate(modules, 1):
        listing.append((name := f"{index}_{kind.rpartition('.')[2]}", kind))
        if config:
            (folder / name).mkdir()
            _dump(folder / name / "config.json", config)
        if weights:
            save_file(weights, folder / name / "model.safetensors")
    entries = [
        {"idx": i, "name": str(i), "path": path}
        | {"type": kind if "." in kind else f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(listing)
    ]
    _dump(folder / "modules.json", entries)
    _dump(folder / "config_sentence_transformers.json", settings or {})
    return folder


def write_embedder(folder, name):
    _dump(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    return add_modules(tiny.write(folder), *EMBEDDERS[name])


def write_scorer(folder, name):
    options, modules, settings = SCORERS[name]
    if options is None:
        return add_modules(tiny.write(folder), modules, settings)
    tiny.write_classifier(folder, **options)
    if modules is not None:
        _dump(folder / "sentence_bert_config.json", {"transformer_task": "sequence-classification"})
        add_modules(folder, modules, settings)
    return folder
