"""A whole model: embeddings, a stack of blocks, and perhaps a head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern import checks
from jaxkern.block import Block, Norm
from jaxkern.chains import chain
from jaxkern.forward import Forward
from jaxkern.layout import Layout
from jaxkern.models.head import Head, SequenceHead
from jaxkern.models.pooling import Pooling
from jaxkern.models.tokenizer import Tokenizer, Tokens, as_texts
from jaxkern.ops.embedding import embedding_lookup
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand


def first_position(skipped_id: int | None) -> int:
    return 0 if skipped_id is None else skipped_id + 1


class Batch(NamedTuple):
    """A model's checked arguments, each `[..., length]`."""

    ids: jax.Array
    real: jax.Array | None
    types: jax.Array | None

    def layout(self, implementation: str | None) -> Layout:
        return Layout(self.ids.shape, self.real).packed(self.ids, implementation)


@node
class Model:
    """A pytree of weights. Pass it to a jitted function as an argument, not through a closure.

    Attributes:
        words, positions, token_types: The tables, each `[rows, hidden]`.
        embedding_norm, final_norm: Applied before and after the blocks.
        skipped_id: RoBERTa's padding id. Positions then count the other ids, and start after it.
        pooling: What `embed` applies to the last hidden state.
        absences: For each of `head`, `tokenizer` and `pooling` that is None, its name and why.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> ids, mask, _ = model.tokenize(["a cat", "the cat sat"])
    >>> model(ids, mask).shape[:2]
    (2, 5)
    """

    words: Operand
    positions: jax.Array
    token_types: jax.Array | None
    embedding_norm: Norm | None
    blocks: Sequence[Block]
    tokenizer: Tokenizer | None = static(default=None)
    final_norm: Norm | None = None
    head: Head | SequenceHead | None = None
    skipped_id: int | None = static(default=None)
    pooling: Pooling | None = dataclasses.field(default_factory=Pooling)
    absences: tuple[tuple[str, str], ...] = static(default=())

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
        batch = checked_batch(self, ids, padding_mask, token_types)
        return _run(self, batch, False, implementation)

    def logits(
        self,
        ids: ArrayLike,
        padding_mask: ArrayLike | None = None,
        token_types: ArrayLike | None = None,
        *,
        implementation: str | None = None,
    ) -> jax.Array:
        """Like a call, through the checkpoint's head, in float32.

        A language model gives `[batch, length, vocabulary]`, a token classifier
        `[batch, length, labels]`, and a sequence classifier `[batch, labels]`.
        """
        part_of(self, "head")
        batch = checked_batch(self, ids, padding_mask, token_types)
        return _run(self, batch, True, implementation)

    def tokenize(
        self, texts: str | Sequence[str], pairs: str | Sequence[str] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`(ids, padding_mask, token_types)`, cut at the model's limit, padded to the longest."""
        columns = [as_texts("texts", texts), *([] if pairs is None else [as_texts("pairs", pairs)])]
        if len(columns[-1]) != len(columns[0]):
            raise ValueError(
                f"pairs must have {len(columns[0])} texts, like texts; got {len(columns[-1])}"
            )
        tokenizer = part_of(self, "tokenizer")
        tokens = tokenizer(columns)
        ids, *types = tokens.padded(tokens.lengths.max(initial=1))
        real = ids >= 0
        types = np.maximum(types[0], 0) if types else np.zeros_like(ids)
        return np.where(real, ids, np.int32(tokenizer.pad_id)), real, types

    def __repr__(self) -> str:
        shape = getattr(self.words, "shape", None)
        return f"Model({len(self.blocks)} blocks, words={shape})"


def require_model(name: str, value: Any) -> None:
    if not isinstance(value, Model):
        raise TypeError(f"{name} must be a Model from models.load, got {type(value).__name__}")


def part_of(model: Model, name: str) -> Any:
    """One that a checkpoint may lack."""
    if (part := getattr(model, name)) is None:
        reason = dict(model.absences).get(name, f"its {name} is None")
        raise ValueError(f"this model has no {name}: {reason}")
    return part


def most_tokens(model: Model) -> int:
    return len(model.positions) - first_position(model.skipped_id)


def in_dtype(model: Model, dtype: DTypeLike) -> Model:
    """Computing in that dtype."""
    blocks = [dataclasses.replace(block, dtype=dtype) for block in model.blocks]
    return dataclasses.replace(model, blocks=blocks)


def type_count(model: Model) -> int:
    return 1 if model.token_types is None else len(model.token_types)


def _unknown(values: Any, count: int, real: Any) -> Any:
    outside = (values < 0) | (values >= count)
    return outside if real is None else outside & real


def _require_known(name: str, values: Any, count: int, real: jax.Array | None) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in (values, real)):
        return
    host, host_real = jax.device_get((values, real))
    unknown = host[_unknown(host, count, host_real)]
    if unknown.size:
        raise ValueError(f"{name} must be from 0 to {count - 1}, got {unknown[0]}")


def require_known_tokens(model: Model, tokens: Tokens) -> None:
    """A tokenizer may have been given further tokens, and its model not."""
    _require_known("the tokenizer's ids", tokens.values[0], model.words.shape[0], None)
    _require_known("the tokenizer's token types", tokens.values[1:], type_count(model), None)


def checked_batch(model: Model, ids: Any, padding_mask: Any, token_types: Any) -> Batch:
    ids = checks.integers("ids", ids)
    checks.rank("ids", ids.shape, 1, "[batch, length]")
    if ids.shape[-1] > (most := most_tokens(model)):
        raise ValueError(
            f"ids has {ids.shape[-1]} tokens a sequence, and the model has only {most} positions"
        )
    real = checks.padding_mask(padding_mask, ids.shape)
    _require_known("ids", ids, model.words.shape[0], real)
    if token_types is not None:
        token_types = checks.integers("token_types", token_types)
        checks.shape("token_types", token_types.shape, ids.shape, "that of ids")
        _require_known("token_types", token_types, type_count(model), real)
    return Batch(ids, real, token_types)


def embeddings(
    model: Model, batch: Batch, layout: Layout, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    """Those of the words, and those of their positions and types."""
    ids, length = batch.ids, batch.ids.shape[-1]
    places = jnp.broadcast_to(jnp.arange(length, dtype=ids.dtype), ids.shape)
    if model.skipped_id is not None:
        counted = ids != model.skipped_id
        places = jnp.where(counted, jnp.cumsum(counted, -1, ids.dtype), 0) + model.skipped_id
    table = model.positions[: first_position(model.skipped_id) + length]
    if model.token_types is not None:
        # A small table of every token type at every position saves a pass over the batch.
        places += 0 if batch.types is None else batch.types * len(table)
        types = model.token_types[: 1 if batch.types is None else None]
        table = (types[:, None].astype(jnp.float32) + table[None]).reshape(-1, table.shape[-1])

    def look_up(table: Operand, rows: jax.Array) -> jax.Array:
        rows = layout.enter(rows[..., None] + 1)[..., 0] - 1  # Padding gets no row.
        dtype = model.blocks[0].dtype
        return embedding_lookup(table, rows, dtype=dtype, implementation=implementation)

    return look_up(model.words, ids), look_up(table, places)


def last_state(
    model: Model, batch: Batch, layout: Layout, forward: Forward, dtype: Any = None
) -> jax.Array:
    """In the layout."""
    words, places = embeddings(model, batch, layout, forward.implementation)
    return forward(
        model.blocks,
        words,
        addend=places,
        input_norm=model.embedding_norm,
        output_norm=model.final_norm,
        output_dtype=dtype,
    )


@functools.partial(jax.jit, static_argnames=("with_head", "implementation"))
def _run(model: Model, batch: Batch, with_head: bool, implementation: str | None) -> jax.Array:
    head = model.head if with_head else None

    def in_layout(layout: Layout) -> jax.Array:
        @chain
        def kernels(model: Model, batch: Batch) -> jax.Array:
            forward = Forward(layout, implementation)
            if not isinstance(head, Head):
                return last_state(model, batch, layout, forward)
            x = last_state(model, batch, layout, forward, head.dtype)
            return head(x, model.words, model.blocks[-1].epsilon, layout.lengths, implementation)

        return layout.leave(kernels(model, batch))

    unknown = _unknown(batch.ids, model.words.shape[0], batch.real)
    if batch.types is not None:
        unknown |= _unknown(batch.types, type_count(model), batch.real)
    spoiled = unknown.any(axis=-1)[..., None, None]
    x = Layout(batch.ids.shape, batch.real).run(in_layout, batch.ids, implementation)
    if isinstance(head, SequenceHead):
        return jnp.where(spoiled[..., 0], jnp.nan, head(x, batch.ids, batch.real, implementation))
    return jnp.where(spoiled, jnp.nan, x)
