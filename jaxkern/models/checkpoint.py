"""Reads the files of a Hugging Face checkpoint, whatever its architecture."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxkern.models.tokenizer import Tokenizer

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LIMITS = {
    "sentence_bert_config.json": "max_seq_length",
    "tokenizer_config.json": "model_max_length",
}
_FILES = ["config.json", "tokenizer.json", _WEIGHTS, _INDEX, "model-*.safetensors", *_LIMITS]


def _extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"loading a model needs {error.name}: install jaxkern's extra, pip install '.[models]'"
        ) from error


def _folder(name_or_folder: str | os.PathLike[str]) -> Path:
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the checkpoint's folder")
    if not isinstance(name_or_folder, str) or name_or_folder.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {path}")
    hub = _extra("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name_or_folder, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name_or_folder!r} is not a folder, and did not download from the hub: {error}"
        ) from error


class Checkpoint:
    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.folder = _folder(name_or_folder)
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.folder} has no config.json, so it is not a checkpoint")
        self.config = self._json("config.json")

    def _json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def tensors(self) -> dict[str, np.ndarray]:
        safetensors, reader = _extra("safetensors"), _extra("safetensors.numpy")
        shards = sorted(set(self._json(_INDEX).get("weight_map", {}).values()))
        single = (self.folder / _WEIGHTS).is_file() or not shards
        tensors: dict[str, np.ndarray] = {}
        for name in [_WEIGHTS] if single else shards:
            path = self.folder / name
            if not path.is_file():
                raise FileNotFoundError(
                    f"{self.folder} has no {name}; only safetensors are read, never a pickle"
                )
            try:
                tensors |= reader.load_file(path)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from error
        return tensors

    def tokenizer(self, positions: int, padding_id: int) -> Tokenizer | None:
        if not self._json("tokenizer.json"):
            return None
        limits = (self._json(name).get(key) for name, key in _LIMITS.items())
        limit = int(min(next(filter(None, limits), positions), positions))
        definition = (self.folder / "tokenizer.json").read_bytes()
        return Tokenizer(definition, limit, padding_id)
