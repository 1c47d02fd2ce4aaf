"""A model in one safetensors file, which a single rename puts in place."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.models import serial
from jaxkern.models.extras import extra
from jaxkern.models.files import INDEX, SAVED, WEIGHTS, DamagedFile, open_safetensors
from jaxkern.models.model import Model, require_model

_OTHER_MODELS = (WEIGHTS, INDEX, "modules.json", "pytorch_model.bin")


def other_checkpoint(folder: Path) -> str | None:
    """A file of one that a saved model would hide from `load`."""
    return next((name for name in _OTHER_MODELS if (folder / name).exists()), None)


def _metadata(file: Any, path: Path) -> dict[str, str]:
    metadata = file.metadata() or {}
    if metadata.get("format") != "jaxkern" or not metadata.get("format_version", "").isdecimal():
        raise ValueError(f"{path} was not written by jaxkern.models.save")
    if (version := int(metadata["format_version"])) > serial.VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxkern reads up to {serial.VERSION}; "
            "upgrade jaxkern"
        )
    return metadata


def _require_room(path: Path) -> None:
    if other := other_checkpoint(path.parent):
        raise FileExistsError(f"{path.parent} holds another checkpoint's {other}; save elsewhere")
    if os.path.lexists(path):
        try:
            with open_safetensors(path) as file:
                _metadata(file, path)
        except (OSError, ValueError) as error:
            raise FileExistsError(f"save replaces only what it can read: {error}") from error


def save(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes the model, quantized or not, to jaxkern.safetensors in `folder`, for `load`.

    An earlier save there is replaced only once the new one is whole. Nothing else is replaced.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> jk.models.save(jk.models.quantize(model), "minilm-fp8")
    >>> model = jk.models.load("minilm-fp8")
    """
    require_model("model", model)
    path = Path(folder).expanduser() / SAVED
    _require_room(path)
    tensors: dict[str, np.ndarray] = {}
    tree = json.dumps(serial.encode(model, "model", tensors), separators=(",", ":"))
    metadata = {"format": "jaxkern", "format_version": str(serial.VERSION), "model": tree}
    content = extra("safetensors.numpy").save(tensors, metadata)

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{SAVED}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Model:
    with open_safetensors(path) as file:
        metadata = _metadata(file, path)
        try:
            model = serial.decode(json.loads(metadata.get("model", "")), file.get_tensor)
            require_model("its content", model)
        except (TypeError, ValueError) as error:
            raise DamagedFile(f"{path} cannot be read: {error}") from error
    return model
