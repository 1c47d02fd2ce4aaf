"""Builds a `Tokenizer` from the files of a checkpoint, as transformers does."""

import json
from pathlib import Path
from typing import Any

from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.config import Config
from jaxkern.models.files import is_present, read_config, read_json, read_text
from jaxkern.models.model import Model, most_tokens, type_count
from jaxkern.models.tokenizer import Tokenizer

_BERT = {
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
_GPT2 = {"eos_token": "<|endoftext|>"}
# The classes that need no tokenizer.json, each with its default special tokens.
_CLASSES: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "distilbert": _BERT,
    "electra": _BERT,
    "roberta": _ROBERTA,
    "gpt2": _GPT2,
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
_MOST_UNUSED_ROWS = 1024  # A word table is often rounded up.


def _token(entry: Any, special: bool) -> dict[str, Any]:
    entry = entry if isinstance(entry, dict) else {"content": entry}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    defaults = flags | {"content": "", "normalized": not special, "special": special}
    return {key: entry.get(key, default) for key, default in defaults.items()}


def _added_tokens(folder: Path, config: Config, definition: Config) -> list[dict[str, Any]]:
    """Those that are never split. Later sources override earlier ones."""
    words = definition.section("model").values.get("vocab", {})
    numbers = words if isinstance(words, dict) else {word[0]: i for i, word in enumerate(words)}
    listed = read_config(folder / "added_tokens.json")
    added = {text: listed.whole(text, None, least=0) for text in listed.values}
    tokens = {number: _token(text, False) for text, number in added.items()}

    named = [config.values[key] for key in (*_BERT, "bos_token", "eos_token") if key in config]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        entries = config.values.get(key, [])
        named += entries.values() if isinstance(entries, dict) else entries
    for token in (_token(entry, True) for entry in named):
        if (number := added.get(token["content"], numbers.get(token["content"]))) is not None:
            tokens[number] = token
    for digits, entry in config.section("added_tokens_decoder").values.items():
        tokens[int(digits)] = _token(entry, False)
    for entry in definition.get("added_tokens", list, []):
        tokens[Config(entry, definition.path).whole("id", None, least=0)] = entry
    return [{"id": number} | tokens[number] for number in sorted(tokens)]


def _lines(path: Path, rows: int) -> list[str]:
    """Of a file that has about a line for each row of the word table."""
    *lines, last = read_text(path).split("\n")  # Some tokens are Unicode's other line breaks.
    if last and len(lines) < rows - _MOST_UNUSED_ROWS:
        raise ValueError(f"{path} is truncated: it stops within line {len(lines) + 1} of {rows}")
    return [line.rstrip(" \t") for line in ([*lines, last] if last else lines)]


def _word_pieces(folder: Path, config: Config, rows: int) -> dict[str, Any]:
    config.require(do_basic_tokenize=True)
    flags = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": _token(config.values["unk_token"], True)["content"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: i for i, token in enumerate(_lines(folder / "vocab.txt", rows))},
        },
    }


def _byte_pairs(folder: Path) -> dict[str, Any]:
    vocabulary = read_json(folder / "vocab.json")
    lines = _lines(folder / "merges.txt", len(vocabulary))
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _from_vocabulary(folder: Path, config: Config, name: str, rows: int) -> dict[str, Any]:
    """What tokenizer.json would hold, for the class of that name."""
    kind = _defaults(name)
    files = ["vocab.txt"] if kind is _BERT else ["vocab.json", "merges.txt"]
    if not kind or not all(is_present(folder / file) for file in files):
        others = f", nor {' and '.join(files)}" if kind else f", which {name} needs"
        raise FileNotFoundError(f"{folder} has no tokenizer.json{others}")
    stages = _word_pieces(folder, config, rows) if kind is _BERT else _byte_pairs(folder)
    if kind is _GPT2:
        config.require(add_bos_token=False, add_eos_token=False)
        return {"version": "1.0", **stages}

    added = _added_tokens(folder, config, Config(stages, folder / files[0]))
    numbers, special = {token["content"]: token["id"] for token in added}, {}
    for key in ("unk", "cls", "sep"):
        if (text := _token(config.values[f"{key}_token"], True)["content"]) not in numbers:
            raise ValueError(f"{folder / files[0]} does not have the {key}_token {text!r}")
        special[key] = [text, numbers[text]]
    roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    processor = {"type": "BertProcessing"} if kind is _BERT else roberta
    edges = {"cls": special["cls"], "sep": special["sep"]}
    return {"version": "1.0", **stages, "post_processor": processor | edges}


def _defaults(name: str) -> dict[str, Any]:
    return _CLASSES.get(name.removesuffix("Fast").removesuffix("Tokenizer").lower(), {})


def _definition(checkpoint: Checkpoint, config: Config, rows: int) -> bytes:
    folder, path = checkpoint.folder, checkpoint.folder / "tokenizer.json"
    model_type = checkpoint.config.get("model_type", str)
    name = (checkpoint.config | config).get("tokenizer_class", str, model_type)
    config = Config(_defaults(name), config.path) | config
    if "added_tokens_decoder" not in config:
        config |= read_config(folder / "special_tokens_map.json")

    definition = read_json(path) or _from_vocabulary(folder, config, name, rows)
    checked = Config(definition, path)
    definition["added_tokens"] = _added_tokens(folder, config, checked)
    for (place, kind), keys in _OVERRIDES.items():
        if checked.section(place).values.get("type") == kind:
            given = (key for key in keys if key in config)
            definition[place] |= {keys[key]: config.flag(key, True) for key in given}
    if checkpoint.module_config.flag("do_lower_case", False):
        stages = [{"type": "Lowercase"}, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": stages}
    # The padding and truncation in a tokenizer.json are whatever its author last used.
    definition |= {"padding": None, "truncation": None}
    return json.dumps(definition, ensure_ascii=False).encode()


def read_tokenizer(checkpoint: Checkpoint, model: Model, padding_id: int) -> Tokenizer:
    module, pipeline = checkpoint.module_config, checkpoint.pipeline_config
    module.require(processing_kwargs={})
    if "message" in module.section("modality_config"):
        raise ValueError(f"{module.path} asks for a chat template, which jaxkern does not apply")
    overrides = module.section("tokenizer_args") | module.section("processor_kwargs")
    config = read_config(checkpoint.folder / "tokenizer_config.json") | overrides
    config.require(split_special_tokens=False)

    limit = config.number("model_max_length", config.number("max_len", most_tokens(model)))
    limit = overrides.number("model_max_length", module.number("max_seq_length", limit))
    names = config.get("model_input_names", list, ["token_type_ids"])
    prompts = pipeline.section("prompts")
    texts = {name: prompts.get(name, str) for name in prompts.values}
    has_default = "default_prompt_name" in pipeline
    return Tokenizer(
        _definition(checkpoint, config, model.words.shape[0]),
        max_length=int(min(limit, most_tokens(model))),
        pad_id=padding_id,
        has_types="token_type_ids" in names and type_count(model) > 1,
        keeps_end=config.choice("truncation_side", "right", {"left": True, "right": False}),
        prompts=tuple(texts.items()),
        default_prompt=pipeline.choice("default_prompt_name", None, texts) if has_default else "",
    )
