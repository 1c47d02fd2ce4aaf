"""The packages that only models need."""

import importlib
from types import ModuleType


def extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxkern.models needs {error.name}: install jaxkern's extra, pip install '.[models]'"
        ) from error
