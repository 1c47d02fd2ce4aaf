"""Checked access to the tensors of a checkpoint."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.block import Dense, Norm
from jaxkern.checks import Shape
from jaxkern.models.files import read_tensors
from jaxkern.models.pooling import Projection


class Weights:
    """A folder's tensors in one dtype, under the names that `rename` gives them."""

    def __init__(self, folder: Path, dtype: np.dtype, rename: Callable[[str], str] = str) -> None:
        self._folder, self._dtype = folder, dtype
        self._tensors = {rename(name): tensor for name, tensor in read_tensors(folder).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _stored(self, name: str) -> np.ndarray:
        if name not in self:
            raise ValueError(f"{self._folder} has no tensor {name}")
        return self._tensors[name]

    def _on_host(self, name: str, shape: Shape) -> np.ndarray:
        tensor = self._stored(name)
        checks.shape(name, tensor.shape, shape, "from config.json")
        checks.dtype(name, tensor.dtype, (*checks.FLOATS, np.dtype(np.float64)))
        return tensor.astype(self._dtype, copy=False)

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

    def projection(
        self, inputs: int, name: str, activation: str | None = None, has_bias: bool = True
    ) -> Projection:
        """With as many outputs as it is stored with."""
        outputs = self._stored(f"{name}.weight").shape[:1]
        weight = self.array((*outputs, inputs), f"{name}.weight")
        bias = self.array(outputs, f"{name}.bias") if has_bias else None
        return Projection(weight, bias, activation)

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
