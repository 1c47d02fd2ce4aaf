"""A model as JSON and named tensors, which is what a saved file holds.

Classes and their fields are stored by name. A new field needs a default that means what earlier
files meant; any other change to one needs a new `VERSION`, and a migration in `decode`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.block import Block, Dense, Norm
from jaxkern.formats import Format
from jaxkern.models.head import Head, SequenceHead
from jaxkern.models.model import Model
from jaxkern.models.pooling import Normalize, Pooling, Projection
from jaxkern.models.tokenizer import Tokenizer
from jaxkern.pytree import unchecked
from jaxkern.qarray import QArray
from jaxkern.stacked import StackedBlocks

VERSION = 1
_OF_BLOCKS = (StackedBlocks, Block, Dense, Norm, QArray, Format)
_OF_MODELS = (Model, Tokenizer, Head, SequenceHead, Pooling, Projection, Normalize)
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (*_OF_BLOCKS, *_OF_MODELS)}


def _stored(array: np.ndarray) -> np.ndarray:
    """safetensors has no int4, does not read float8 into NumPy, and ignores strides."""
    array = np.asarray(array, order="C")
    if array.dtype == checks.INT4:
        halves = np.pad(array.ravel().view(np.uint8) & 15, (0, array.size % 2))
        return halves[::2] | halves[1::2] << 4
    return array.view(np.uint8) if array.dtype == checks.FP8 else array


def _restored(stored: np.ndarray, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    if dtype == checks.INT4:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).ravel()[: math.prod(shape)]
    return stored.view(dtype).reshape(shape)


def encode(value: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Adds the arrays to `tensors`, each under its path from `name`."""
    value = value.item() if isinstance(value, np.generic) else value  # It may be a static field.
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        tensors[name] = np.frombuffer(value, np.uint8)
        return {"bytes": name}
    if isinstance(value, jax.Array | np.ndarray):
        tensors[name] = _stored(np.asarray(value))
        return {"tensor": name, "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, np.dtype | type):
        return {"dtype": jnp.dtype(value).name}
    if type(value) in (list, tuple):
        items = [encode(item, f"{name}.{i}", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if type(value) not in _CLASSES.values():
        raise TypeError(f"{name} is a {type(value).__name__}, which cannot be saved")
    keys = [field.name for field in dataclasses.fields(value)]
    fields = {key: encode(getattr(value, key), f"{name}.{key}", tensors) for key in keys}
    return {"class": type(value).__name__, "fields": fields}


def _instance(name: str, values: dict[str, Any]) -> Any:
    """Exactly as it was saved, so without the checks and conversions of its constructor."""
    fields = {field.name: field for field in dataclasses.fields(_CLASSES[name])}
    if unknown := values.keys() - fields.keys():
        raise ValueError(f"this jaxkern's {name} has no {min(unknown)}; a later one may")
    for key in fields.keys() - values.keys():
        default, factory = fields[key].default, fields[key].default_factory
        if default is factory:  # Both are missing.
            raise ValueError(f"a {name} lacks its {key}")
        values[key] = default if factory is dataclasses.MISSING else factory()
    return unchecked(_CLASSES[name], **values)


def decode(value: Any, tensor: Callable[[str], np.ndarray]) -> Any:
    match value:
        case list():
            return [decode(item, tensor) for item in value]
        case {"tuple": items}:
            return tuple(decode(items, tensor))
        case {"bytes": name}:
            return tensor(name).tobytes()
        case {"tensor": name, "dtype": dtype, "shape": shape}:
            return jnp.asarray(_restored(tensor(name), jnp.dtype(dtype), shape))
        case {"dtype": dtype}:
            return jnp.dtype(dtype)
        case {"class": name, "fields": fields} if name in _CLASSES:
            return _instance(name, {key: decode(item, tensor) for key, item in fields.items()})
        case dict():
            raise ValueError(f"this jaxkern does not know {value.get('class', list(value))}")
    return value
