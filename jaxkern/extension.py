"""The compiled kernels: loading them, and calling a handler."""

import importlib
import math
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

from jaxkern import partitioning
from jaxkern.checks import Shape
from jaxkern.formats import Format
from jaxkern.launch import Launch
from jaxkern.qarray import Operand, QArray, assemble, group_length
from jaxkern.results import Result

BUILD_COMMAND = "JAXKERN_CUDA=ON pip install . (in a checkout of jaxkern)"


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        module = importlib.import_module("jaxkern._ffi")
    except ModuleNotFoundError:
        return None, "the CUDA kernels are not built"
    except ImportError as error:
        return None, f"the CUDA kernels did not load: {error}"
    # A handler with newer FFI headers than the running jaxlib stops the backend from starting.
    if _release(module.jaxlib_version) > _release(jaxlib.version.__version__):
        return None, f"the CUDA kernels were built for jaxlib {module.jaxlib_version} or later"
    for name, handler in module.handlers.items():
        jax.ffi.register_ffi_target(f"jaxkern_{name}", handler, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(f"jaxkern_{name}")
    return module, None


# Exactly one of them is None.
module, absence = _load()


def export_checks() -> list[Any]:
    """The `disabled_checks` with which `jax.export` takes jaxkern's kernels.

    JAX refuses a custom call that may change between versions, as these may.

    >>> f = jax.jit(jk.layer_norm)
    >>> exported = jax.export.export(f, disabled_checks=jk.export_checks())(jnp.eye(8), jnp.ones(8))
    """
    handlers = module.handlers if module else ()
    return [jax.export.DisabledSafetyCheck.custom_call(f"jaxkern_{name}") for name in handlers]


def _attribute(value: Any) -> Any:
    if isinstance(value, bool | str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def _terms(name: str, shape: Shape, group_size: int | None, *terms: Any) -> dict[str, Any]:
    """A scale and an optional offset as a kernel indexes them: for all rows, or for each."""
    present = [term for term in terms if term is not None]
    *rows, groups = jnp.broadcast_shapes((1,) * len(shape), *(term.shape for term in present))
    full = (*(rows if math.prod(rows) == 1 else shape[:-1]), groups)
    names = (f"{name}_scale", f"{name}_offset")
    named = {
        key: jnp.broadcast_to(term, full) if term.size != math.prod(full) else term.reshape(full)
        for key, term in zip(names, present, strict=False)
    }
    return named | ({f"{name}_group": group_size} if groups > 1 else {})


def _operand(name: str, value: Operand) -> dict[str, Any]:
    if not isinstance(value, QArray):
        return {name: value}
    return {name: value.qvalue} | _terms(
        name, value.shape, value.group_size, value.scale, value.offset
    )


def _rounding(name: str, shape: Shape, fmt: Format) -> dict[str, Any]:
    """What a kernel must be told in order to round a result."""
    told = {f"{name}_codes": fmt.dtype.name, f"{name}_premultiply": fmt.premultiply}
    if fmt.scale is not None:
        return told | _terms(name, shape, fmt.group_size, fmt.scale)
    return told | {
        f"{name}_group": group_length(shape[-1], fmt.group_size),
        f"{name}_symmetric": fmt.symmetric,
        f"{name}_full_range": fmt.full_range,
    }


def custom_call(
    handler: str,
    operands: Mapping[str, Operand | None],
    results: Mapping[str, Result],
    batch: Shape = (),
    overwrites: Mapping[str, str] | None = None,
    **attributes: Any,
) -> dict[str, Operand]:
    """Calls a handler with named buffers.

    Args:
        batch: The leading dimensions along which no result depends on another's operands.
        overwrites: Maps an operand to the result that takes over its buffer.
    """
    told, outputs = dict(attributes), {}
    for name, value in operands.items():
        told |= {} if value is None else _operand(name, value)
    for name, result in results.items():
        outputs[name] = jax.ShapeDtypeStruct(result.shape, result.format.dtype)
        if fmt := result.format.quantized:
            told |= _rounding(name, result.shape, fmt)
        if result.format.has_codes and result.format.measured:
            abstract = result.abstract()
            outputs[f"{name}_scale"] = abstract.scale
            if abstract.offset is not None:
                outputs[f"{name}_offset"] = abstract.offset

    inputs = {name: value for name, value in told.items() if isinstance(value, jax.Array)}
    settings = {n: _attribute(v) for n, v in told.items() if n not in inputs and v is not None}
    aliases = [
        (list(inputs).index(a), list(outputs).index(b)) for a, b in (overwrites or {}).items()
    ]
    launch = Launch(
        handler,
        tuple(inputs),
        tuple(outputs),
        tuple(outputs.values()),
        tuple(settings.items()),
        tuple(aliases),
        batch if partitioning.shards(batch) > 1 else (),
    )
    written = dict(zip(outputs, launch.bind(*inputs.values()), strict=True))

    def assembled(name: str, result: Result) -> Operand:
        fmt = result.format.quantized
        if fmt is None or not result.format.has_codes:
            return written[name]
        if fmt.scale is not None:
            scale = fmt.scale.reshape(result.abstract().scale.shape)
            return assemble(written[name], scale, None, fmt.group_size)
        scale, offset = written[f"{name}_scale"], written.get(f"{name}_offset")
        return assemble(written[name], scale, offset, fmt.group_size)

    return {name: assembled(name, result) for name, result in results.items()}
