"""Checked access to the JSON settings of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxkern import checks

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_TORCH_ACTIVATIONS = {
    "Identity": None,
    "GELU": "gelu_erf",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}


class Config:
    """One file's settings. Callers give the default that its own library has for a missing key."""

    def __init__(self, values: Any, path: Path) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(values).__name__}")
        self.values: dict[str, Any] = {k: v for k, v in values.items() if v is not None}
        self.path = path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __or__(self, other: "Config") -> "Config":
        return Config(self.values | other.values, self.path)

    def _get(self, key: str, default: Any) -> tuple[str, Any]:
        return f"{key} in {self.path}", self.values.get(key, default)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        name, value = self._get(key, default)
        if value is not default and not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, got {value!r}")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.path)

    def aliased(self, **keys: str) -> "Config":
        """Each keyword is another name for a key, and overrides it."""
        given = {key: self.values[alias] for alias, key in keys.items() if alias in self}
        return Config(self.values | given, self.path)

    def whole(self, key: str, default: int | None, least: int = 1) -> int:
        return checks.whole(*self._get(key, default), least)

    def number(self, key: str, default: float) -> float:
        return checks.number(*self._get(key, default), least=0)

    def flag(self, key: str, default: bool) -> bool:
        return checks.flag(*self._get(key, default))

    def choice(self, key: str, default: str | None, choices: Mapping[str, Any]) -> Any:
        name, value = self._get(key, default)
        checks.one_of(name, value, list(choices))
        return choices[value]

    def activation(self, key: str, default: str) -> str:
        return self.choice(key, default, _ACTIVATIONS)

    def torch_activation(self, key: str, default: str | None = None) -> str | None:
        """From the path of a class. An unknown one stays, and is refused where it is applied."""
        path = self.get(key, str, default)
        name = path.rpartition(".")[2] if path.startswith("torch.") else path
        return _TORCH_ACTIVATIONS.get(name, path)

    def require(self, **fixed: Any) -> None:
        """For options whose other values would change the result."""
        for key, needed in fixed.items():
            name, value = self._get(key, needed)
            if value != needed:
                raise ValueError(f"{name} is {value!r}, and jaxkern supports only {needed!r}")
