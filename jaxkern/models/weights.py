"""What the mappings of all architectures share: a checked configuration, and checked tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.block import Dense, Norm
from jaxkern.checks import Shape
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.head import Head

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_ALWAYS_FIXED = {"add_cross_attention": False, "pruned_heads": {}, "quantization_config": {}}


class Config:
    """Reads config.json. Each default is what transformers assumes for a missing key."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._values, self._path = checkpoint.config, checkpoint.folder / "config.json"

    def _get(self, key: str, default: Any) -> tuple[str, Any]:
        value = self._values.get(key)
        return f"{key} in {self._path}", default if value is None else value

    def whole(self, key: str, default: int, least: int = 1) -> int:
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

    def require(self, **fixed: Any) -> None:
        """For options whose other values would change the result."""
        for key, needed in (_ALWAYS_FIXED | fixed).items():
            name, value = self._get(key, needed)
            if value != needed:
                raise ValueError(f"{name} is {value!r}, and jaxkern supports only {needed!r}")


class Weights:
    """A checkpoint's tensors in one dtype, under the names that `rename` gives them."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: np.dtype, rename: Callable[[str], str]
    ) -> None:
        self._dtype = dtype
        self._tensors = {rename(name): tensor for name, tensor in checkpoint.tensors().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _on_host(self, name: str, shape: Shape) -> np.ndarray:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}")
        checks.shape(name, self._tensors[name].shape, shape, "from config.json")
        checks.dtype(name, self._tensors[name].dtype, (*checks.FLOATS, np.dtype(np.float64)))
        return self._tensors[name].astype(self._dtype)

    def array(self, shape: Shape, *names: str) -> jax.Array:
        """Tensors of one shape, one after the other along their first axis."""
        return jnp.asarray(np.concatenate([self._on_host(name, shape) for name in names]))

    def dense(self, shape: Shape, *names: str) -> Dense:
        weight = self.array(shape, *(f"{name}.weight" for name in names))
        return Dense(weight, self.array(shape[:1], *(f"{name}.bias" for name in names)))

    def transposed_dense(self, shape: Shape, name: str) -> Dense:
        """Of `shape`, from a weight that is stored as `[in, out]`."""
        weight = jnp.asarray(self._on_host(f"{name}.weight", shape[::-1]).T)
        return Dense(weight, self.array(shape[:1], f"{name}.bias"))

    def norm(self, width: int, name: str) -> Norm:
        return Norm(self.array((width,), f"{name}.weight"), self.array((width,), f"{name}.bias"))

    def words(self, shape: Shape, words: str, decoder: str, tied: bool) -> jax.Array:
        """A file may leave out either of two tied tensors."""
        return self.array(
            shape, decoder if tied and words not in self and decoder in self else words
        )

    def decoder(self, shape: Shape, words: str, decoder: str, tied: bool) -> jax.Array | None:
        """None if it is the word table."""
        stored = [self._tensors[name] for name in (words, decoder) if name in self]
        if tied and (len(stored) < 2 or np.array_equal(stored[0], stored[1], equal_nan=True)):
            return None
        return self.array(shape, decoder)


def head_fields(read: Callable[[], Head]) -> dict[str, Any]:
    """Those of a `Model`. Without a whole head it still gives hidden states."""
    try:
        return {"head": read()}
    except ValueError as error:
        return {"why_no_head": str(error)}
