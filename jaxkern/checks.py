"""Argument checks. Each error names the argument, what it got and what it needs."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

F32, BF16, F16 = jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
INT8, INT4, FP8 = jnp.dtype(jnp.int8), jnp.dtype(jnp.int4), jnp.dtype(jnp.float8_e4m3fn)
INT32 = np.iinfo(np.int32)
FLOATS = (F32, BF16, F16)
CODES = (INT8, INT4, FP8)


def _listed(choices: Sequence[Any]) -> str:
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def dtype(name: str, value: Any, allowed: Sequence[np.dtype]) -> np.dtype:
    try:
        found = jnp.dtype(value) if isinstance(value, str | type | np.dtype) else None
    except TypeError:
        found = None
    if found is None or found not in allowed:
        got = repr(value) if found is None else found
        raise TypeError(f"{name} must be {_listed(allowed)}, got {got}")
    return found


def array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        # JAX may read a NumPy array in place, after the caller has written to it again.
        return jnp.asarray(np.array(value) if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error


def floats(name: str, value: Any) -> jax.Array:
    result = array(name, value)
    dtype(name, result.dtype, FLOATS)
    return result


def wide_integers(name: str, value: Any) -> Any:
    """Integers in their own dtype. Those on the host stay there, since JAX may cut them short."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    value = array(name, value) if on_device else np.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    return value


def exceeds_int32(dtype: np.dtype) -> bool:
    return jnp.iinfo(dtype).max > INT32.max


def integers(name: str, value: Any) -> jax.Array:
    """Any integers as int32. Those too large for it saturate, where a cast would wrap them."""
    value = wide_integers(name, value)
    if exceeds_int32(value.dtype):
        value = value.clip(max(jnp.iinfo(value.dtype).min, INT32.min), INT32.max)
    return jnp.asarray(value.astype(np.int32))


def token_indices(value: Any) -> jax.Array:
    result = integers("indices", value)
    if result.ndim == 0:
        raise ValueError("indices must be [..., keep], got a scalar")
    return result


def shape(name: str, got: Shape, needed: Shape, meaning: str) -> None:
    if tuple(got) != tuple(needed):
        raise ValueError(f"{name} must have shape {tuple(needed)} ({meaning}), got {tuple(got)}")


def broadcasts(name: str, got: Shape, full: Shape, meaning: str) -> Shape:
    """Returns `got` with unit dimensions in front, up to the rank of `full`."""
    padded = (1,) * (len(full) - len(got)) + tuple(got)
    if len(got) > len(full) or any(n not in (1, m) for n, m in zip(padded, full, strict=True)):
        raise ValueError(f"{name} must broadcast to {tuple(full)} ({meaning}), got {tuple(got)}")
    return padded


def rank(name: str, got: Shape, least: int, layout: str) -> None:
    if len(got) < least or got[-1] == 0:
        raise ValueError(f"{name} must be {layout}, with a last axis that is not empty; got {got}")


def vector(name: str, value: Any, width: int) -> jax.Array | None:
    """An optional float array with one entry for each channel."""
    if value is None:
        return None
    result = floats(name, value)
    shape(name, result.shape, (width,), "one for each channel")
    return result


def lengths(name: str, value: Any, batch: Shape) -> jax.Array | None:
    if value is None:
        return None
    result = integers(name, value)
    shape(name, result.shape, batch, "one for each sequence")
    return result


def padding_mask(value: Any, tokens: Shape) -> jax.Array | None:
    if value is None:
        return None
    mask = array("padding_mask", value)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(f"padding_mask must be boolean or integer, got {mask.dtype}")
    shape("padding_mask", mask.shape, tokens, "[batch, length]")
    return mask.astype(bool)


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be {_listed(list(map(repr, choices)))}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf) -> float:
    if (
        isinstance(value, jax.core.Tracer | str)
        or np.ndim(value)
        or not hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a number that is known at trace time, got {value!r}")
    if not math.isfinite(value) or value < least:
        bound = f" and at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{name} must be finite{bound}, got {value}")
    return float(value)
