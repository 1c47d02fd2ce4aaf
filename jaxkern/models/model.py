"""An encoder: embeddings, their norm, and a stack of blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.block import Block, Norm
from jaxkern.models.tokenizer import Tokenizer
from jaxkern.ops.embedding import embedding_lookup
from jaxkern.ops.norm import skip_layer_norm
from jaxkern.pytree import node, static
from jaxkern.recipes import Recipe, quantize_blocks
from jaxkern.stack import transformer_stack


@node
class Model:
    """A pytree of weights. Pass it to a jitted function as an argument, not through a closure."""

    words: jax.Array  # [vocabulary, hidden]
    positions: jax.Array  # [max_length, hidden]
    token_types: jax.Array  # [types, hidden]
    embedding_norm: Norm
    blocks: list[Block]
    tokenizer: Tokenizer | None = static(default=None)

    def __call__(
        self,
        ids: ArrayLike,
        padding_mask: ArrayLike | None = None,
        token_types: ArrayLike | None = None,
        *,
        implementation: str | None = None,
    ) -> jax.Array:
        """The last hidden state, `[batch, length, hidden]`, with zeros at padding.

        All three arguments are `[batch, length]`. An id or a token type that the model does not
        have raises an error. Under `jit`, where it cannot, that sequence's result is NaN.
        """
        ids = checks.integers("ids", ids)
        checks.rank("ids", ids.shape, 1, "[batch, length]")
        if ids.shape[-1] > len(self.positions):
            raise ValueError(
                f"ids has {ids.shape[-1]} tokens a sequence, and the model has only "
                f"{len(self.positions)} positions"
            )
        real = checks.padding_mask(padding_mask, ids.shape)
        _require_known("ids", ids, len(self.words), real)
        if token_types is not None:
            token_types = checks.integers("token_types", token_types)
            checks.shape("token_types", token_types.shape, ids.shape, "that of ids")
            _require_known("token_types", token_types, len(self.token_types), real)
        return _forward(self, ids, real, token_types, implementation)

    def tokenize(
        self, texts: str | Sequence[str], pairs: str | Sequence[str] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`(ids, padding_mask, token_types)`, cut at the model's limit, padded to the longest."""
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer: its checkpoint had no tokenizer.json")
        return self.tokenizer(texts, pairs)

    def __repr__(self) -> str:
        shape = getattr(self.words, "shape", None)
        return f"Model({len(self.blocks)} blocks, words={shape})"


def _unknown(values: Any, count: int, real: Any) -> Any:
    outside = (values < 0) | (values >= count)
    return outside if real is None else outside & real


def _require_known(name: str, values: jax.Array, count: int, real: jax.Array | None) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in (values, real)):
        return
    host, host_real = jax.device_get((values, real))
    unknown = host[_unknown(host, count, host_real)]
    if unknown.size:
        raise ValueError(f"{name} must be from 0 to {count - 1}, got {unknown[0]}")


@functools.partial(jax.jit, static_argnames="implementation")
def _forward(
    model: Model,
    ids: jax.Array,
    real: jax.Array | None,
    types: jax.Array | None,
    implementation: str | None,
) -> jax.Array:
    first, length = model.blocks[0], ids.shape[-1]
    types = jnp.zeros_like(ids) if types is None else types
    lookup = functools.partial(embedding_lookup, dtype=first.dtype, implementation=implementation)
    # A small table of every token type at every position saves a pass over the batch.
    places = model.token_types[:, None].astype(jnp.float32) + model.positions[:length]
    x, _ = skip_layer_norm(
        lookup(model.words, ids),
        lookup(places.reshape(-1, places.shape[-1]), types * length + jnp.arange(length)),
        model.embedding_norm.gamma,
        model.embedding_norm.beta,
        epsilon=first.epsilon,
        post_norm=True,
        implementation=implementation,
    )
    hidden = transformer_stack(model.blocks, x, padding_mask=real, implementation=implementation)
    unknown = _unknown(ids, len(model.words), real) | _unknown(types, len(model.token_types), real)
    return jnp.where(unknown.any(axis=-1)[..., None, None], jnp.nan, hidden)


def quantize(model: Model, recipe: str | Recipe | None = None) -> Model:
    """The model with quantized blocks, and its word table in the computing dtype.

    Args:
        recipe: "fp8", which is the default, "int8" or a `Recipe`. None of them needs data.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model from models.load, got {type(model).__name__}")
    recipe = "fp8" if recipe is None else recipe
    blocks = quantize_blocks(model.blocks, recipe, input_norm=model.embedding_norm)
    return dataclasses.replace(model, words=model.words.astype(blocks[0].dtype), blocks=blocks)
