"""The compiled kernels: loading them, and calling a handler."""

import importlib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxkern.qarray import Operand, QArray, assemble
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
    return module, None


# Exactly one of them is None.
module, absence = _load()


def _attribute(value: Any) -> Any:
    if isinstance(value, bool | str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def custom_call(
    handler: str,
    operands: Mapping[str, Operand | None],
    results: Mapping[str, Result],
    **attributes: Any,
) -> dict[str, Operand]:
    """Calls a handler with named buffers; `ffi/common/call.h` is the other side."""
    inputs: dict[str, jax.Array] = {}
    for name, value in operands.items():
        if isinstance(value, QArray):
            inputs[name] = value.qvalue
            inputs[f"{name}_scale"] = (value if value.scale.size == 1 else value.broadcast()).scale
        elif value is not None:
            inputs[name] = value

    outputs: dict[str, jax.ShapeDtypeStruct] = {}
    for name, result in results.items():
        abstract, fmt = result.abstract(), result.format.quantized
        outputs[name] = abstract if fmt is None else abstract.qvalue
        if result.format.measured:
            outputs[f"{name}_scale"] = abstract.scale
        elif fmt is not None:
            inputs[f"{name}_scale"] = fmt.scale.reshape(abstract.scale.shape)

    arrays = jax.ffi.ffi_call(f"jaxkern_{handler}", list(outputs.values()))(
        *inputs.values(),
        operands="".join(f"{name}," for name in inputs),
        results="".join(f"{name}," for name in outputs),
        **{name: _attribute(value) for name, value in attributes.items()},
    )
    buffers = inputs | dict(zip(outputs, arrays, strict=True))
    return {
        name: buffers[name]
        if (fmt := result.format.quantized) is None
        else assemble(buffers[name], buffers[f"{name}_scale"], group_size=fmt.group_size)
        for name, result in results.items()
    }
