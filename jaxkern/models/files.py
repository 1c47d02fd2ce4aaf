"""Finds a model's folder, and reads the files in it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.models.config import Config
from jaxkern.models.extras import extra

WEIGHTS, INDEX, SAVED = "model.safetensors", "model.safetensors.index.json", "jaxkern.safetensors"
_NEEDED = ["*config*.json", WEIGHTS, INDEX, "model-*.safetensors", SAVED, "modules.json"]
_NEEDED += ["tokenizer.json", "vocab.*", "merges.txt", "*_tokens*.json"]


class DamagedFile(ValueError):
    """Unlike a part that jaxkern does not support, this always stops a load."""


def find_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the checkpoint's folder")
    if not isinstance(name_or_folder, str) or name_or_folder.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {path}")
    hub = extra("huggingface_hub")
    patterns = [*_NEEDED, *(f"[0-9]*/{name}" for name in _NEEDED)]  # Such as 2_Dense/.
    try:
        return Path(hub.snapshot_download(name_or_folder, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name_or_folder!r} is not a folder, and did not download from the hub: {error}"
        ) from error


def is_present(path: Path) -> bool:
    """A copy of the hub's cache without its blobs has broken links, which are not absent files."""
    if os.path.lexists(path) and not path.is_file():
        raise DamagedFile(f"{path} is {'a folder' if path.is_dir() else 'a broken link'}")
    return path.is_file()


def read_json(path: Path, kind: type = dict) -> Any:
    """An empty `kind` if there is no such file."""
    if not is_present(path):
        return kind()
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFile(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise DamagedFile(f"{path} must hold a {kind.__name__}, got {type(content).__name__}")
    return content


def read_config(path: Path) -> Config:
    return Config(read_json(path), path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DamagedFile(f"{path} is not UTF-8: {error}") from error


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    safetensors = extra("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is truncated or damaged: {error}") from error


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    index = read_config(folder / INDEX).section("weight_map")
    shards = sorted({index.get(name, str) for name in index.values})
    tensors: dict[str, np.ndarray] = {}
    for name in [WEIGHTS] if (folder / WEIGHTS).is_file() or not shards else shards:
        if not is_present(folder / name):
            raise FileNotFoundError(
                f"{folder} has no {name}; only safetensors are read, never a pickle"
            )
        with open_safetensors(folder / name) as file:
            for key in file.offset_keys():
                dtype = file.get_slice(key).get_dtype()
                if dtype.partition("_")[0] in ("F8", "F6", "F4"):
                    raise ValueError(f"{key} in {folder / name} is {dtype}, so already quantized")
                tensors[key] = file.get_tensor(key)
    return tensors
