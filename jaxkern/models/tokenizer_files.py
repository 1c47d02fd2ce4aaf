"""Builds a `Tokenizer` from the files of a checkpoint, as transformers does."""

import json
from pathlib import Path
from typing import Any

from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.config import Config
from jaxkern.models.files import DamagedFile, read_config, read_json, read_lines
from jaxkern.models.tokenizer import Tokenizer

_WORD_PIECES = {
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}
_ROBERTA = {
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "mask_token": {"content": "<mask>", "lstrip": True},
}
# By the name of the class that can be built without a tokenizer.json, its special tokens.
_SPECIAL = {
    "bert": _WORD_PIECES,
    "distilbert": _WORD_PIECES,
    "electra": _WORD_PIECES,
    "roberta": _ROBERTA,
    "gpt2": {"eos_token": "<|endoftext|>"},
}
# Settings in tokenizer_config.json that override a stage: its place, its type and their keys there.
_OVERRIDES = {
    ("normalizer", "BertNormalizer"): {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    },
    ("pre_tokenizer", "ByteLevel"): {"add_prefix_space": "add_prefix_space"},
}


def _token(entry: Any, special: bool) -> dict[str, Any]:
    entry = entry if isinstance(entry, dict) else {"content": entry}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    defaults = flags | {"content": "", "normalized": not special, "special": special}
    return {key: entry.get(key, default) for key, default in defaults.items()}


def _added_tokens(
    folder: Path, config: Config, named: list[Any], vocabulary: dict[str, int]
) -> list[dict[str, Any]]:
    """Those that are never split."""
    added = read_json(folder / "added_tokens.json")
    tokens = {number: _token(text, False) for text, number in added.items()}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        entries = config.values.get(key, [])
        named = [*named, *(entries.values() if isinstance(entries, dict) else entries)]
    for token in (_token(entry, True) for entry in named):
        if (number := added.get(token["content"], vocabulary.get(token["content"]))) is not None:
            tokens[number] = token
    for number, entry in config.section("added_tokens_decoder").values.items():
        tokens[int(number)] = _token(entry, False)
    return [{"id": number} | tokens[number] for number in sorted(tokens)]


def _word_pieces(folder: Path, config: Config, unknown: str) -> dict[str, Any]:
    config.require(do_basic_tokenize=True)
    flags = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: i for i, token in enumerate(read_lines(folder / "vocab.txt"))},
        },
    }


def _byte_pairs(folder: Path) -> dict[str, Any]:
    lines = read_lines(folder / "merges.txt")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
    }


def _from_vocabulary(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """What tokenizer.json would hold."""
    folder = checkpoint.folder
    name = (checkpoint.config | config).get("tokenizer_class", str, "")
    name = name or checkpoint.config.get("model_type", str)
    defaults: Any = _SPECIAL.get(name.removesuffix("Fast").removesuffix("Tokenizer").lower())
    files = ["vocab.txt"] if defaults is _WORD_PIECES else ["vocab.json", "merges.txt"]
    if defaults is None or not all((folder / file).is_file() for file in files):
        others = f", nor {' and '.join(files)}" if defaults else f", which {name} needs"
        raise FileNotFoundError(f"{folder} has no tokenizer.json{others}")

    if "added_tokens_decoder" not in config:
        config |= read_config(folder / "special_tokens_map.json")
    named = defaults | {
        k: v for k, v in config.values.items() if k in (*_ROBERTA, "bos_token", "eos_token")
    }
    texts = {key: _token(entry, True)["content"] for key, entry in named.items()}
    is_bert = defaults is _WORD_PIECES
    definition = (
        _word_pieces(folder, config, texts["unk_token"]) if is_bert else _byte_pairs(folder)
    )
    added = _added_tokens(folder, config, list(named.values()), definition["model"]["vocab"])

    def special(key: str) -> list[Any]:
        for token in added:
            if token["content"] == texts[key]:
                return [texts[key], token["id"]]
        raise DamagedFile(f"{folder / files[0]} does not have the {key} {texts[key]!r}")

    if is_bert:
        special("unk_token")
    if "cls_token" in defaults:
        roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
        kind = {"type": "BertProcessing"} if is_bert else roberta
        definition["post_processor"] = kind | {
            "cls": special("cls_token"),
            "sep": special("sep_token"),
        }
    return {"version": "1.0", "added_tokens": added, **definition}


def _definition(checkpoint: Checkpoint, config: Config) -> bytes:
    definition = read_json(checkpoint.folder / "tokenizer.json")
    definition = definition or _from_vocabulary(checkpoint, config)
    for (place, kind), keys in _OVERRIDES.items():
        if (definition.get(place) or {}).get("type") == kind:
            definition[place] |= {
                keys[key]: config.flag(key, True) for key in keys if key in config
            }
    if checkpoint.module_config.flag("do_lower_case", False):
        stages = [{"type": "Lowercase"}, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": stages}
    # The padding and truncation in a tokenizer.json are whatever its author last used.
    return json.dumps(
        definition | {"padding": None, "truncation": None}, ensure_ascii=False
    ).encode()


def read_tokenizer(checkpoint: Checkpoint, positions: int, padding_id: int) -> Tokenizer:
    """`positions` is the most tokens that the model takes."""
    config = checkpoint.overridden("tokenizer_config.json", "tokenizer_args", "processor_kwargs")
    module, pipeline = checkpoint.module_config, checkpoint.pipeline_config
    module.require(processing_kwargs={})
    if "message" in module.section("modality_config"):
        raise ValueError(f"{module.path} asks for a chat template, which jaxkern does not apply")
    limit = config.number("model_max_length", config.number("max_len", positions))
    prompts = pipeline.section("prompts")
    texts = {name: prompts.get(name, str) for name in prompts.values}
    has_default = "default_prompt_name" in pipeline
    return Tokenizer(
        _definition(checkpoint, config),
        max_length=int(min(module.number("max_seq_length", limit), positions)),
        pad_id=padding_id,
        has_types="token_type_ids" in config.get("model_input_names", list, ["token_type_ids"]),
        keeps_end=config.choice("truncation_side", "right", {"left": True, "right": False}),
        prompts=tuple(texts.items()),
        default_prompt=pipeline.choice("default_prompt_name", None, texts) if has_default else "",
    )
