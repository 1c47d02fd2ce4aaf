"""Applying a recipe to a whole model."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import dispatch
from jaxkern.calibration import batches
from jaxkern.formats import Format
from jaxkern.forward import norm_keywords
from jaxkern.layout import Layout
from jaxkern.models.model import Batch, Model, checked_batch, embeddings, require_model
from jaxkern.ops.norm import skip_layer_norm
from jaxkern.ops.quantize import quantize as quantize_array
from jaxkern.quantizing import quantize_blocks
from jaxkern.recipes import Recipe, as_recipe
from jaxkern.stacked import StackedBlocks

_FIRST_WITH_FLOAT8 = (8, 9)
_TEXTS_AT_ONCE = 256
_TOKENS_AT_ONCE = 2048


def _default_recipe(model: Model) -> str:
    card = dispatch.local_card() if dispatch.platform_of(model) == "cuda" else None
    return "int8" if card and card.capability < _FIRST_WITH_FLOAT8 else "fp8"


def _tokenized(model: Model, texts: Iterator[Any]) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of like lengths, in few shapes, since each shape is a compile."""
    while some := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
        are_pairs = all(_is_text(item) and not isinstance(item, str) for item in some)
        columns = zip(*some, strict=True) if are_pairs else [some]
        batch = model.tokenize(*columns)
        lengths = batch[1].sum(axis=-1)
        rounded = 2 ** np.ceil(np.log2(np.maximum(lengths, 64))).astype(int)
        widths = np.minimum(rounded, cast(Any, model.tokenizer).max_length)
        for width in np.unique(widths):
            rows, count = np.flatnonzero(widths == width), max(_TOKENS_AT_ONCE // width, 1)
            for chosen in np.split(rows, range(count, len(rows), count)):
                parts = (x[chosen, :width] for x in batch)
                yield tuple(
                    np.pad(x, [(0, count - len(x)), (0, width - x.shape[1])]) for x in parts
                )


@jax.jit
def _stack_input(model: Model, batch: Batch) -> jax.Array:
    words, places = embeddings(model, batch, Layout(batch.ids.shape, batch.real), None)
    if model.embedding_norm is None:
        return words + places
    norm = norm_keywords(model.blocks[0], model.embedding_norm)
    return cast(jax.Array, skip_layer_norm(words, places, **norm)[0])


def _is_text(item: Any) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return isinstance(item[0] if is_pair else item, str)


def _stack_inputs(model: Model, calibration: Any) -> Iterator[tuple[jax.Array, jax.Array | None]]:
    calibration = [calibration] if isinstance(calibration, str) else calibration
    if isinstance(calibration, Iterable) and not isinstance(calibration, dict):
        items = iter(calibration)
        first = list(itertools.islice(items, 1))
        if first and _is_text(first[0]):
            calibration = _tokenized(model, itertools.chain(first, items))
        elif items is calibration:
            calibration = itertools.chain(first, items)
    for arguments in batches(calibration, ("ids", "padding_mask", "token_types")):
        batch = checked_batch(model, *arguments)
        yield _stack_input(model, batch), batch.real


def _with_small_tables(model: Model, fmt: Format | None) -> Model:
    """Casts the large weights outside the blocks to the dtypes that they are used in."""
    words, head = cast(jax.Array, model.words), model.head
    dtype = model.blocks[0].dtype
    if head:
        if head.weight is None and fmt:
            head = dataclasses.replace(head, weight=words)
        elif head.weight is None and head.dtype != dtype:
            dtype = words.dtype
        wanted = head.dtype
        head = jax.tree.map(lambda leaf: jnp.asarray(leaf, wanted) if leaf.ndim > 1 else leaf, head)
    table = quantize_array(words, fmt) if fmt else jnp.asarray(words, dtype)
    return dataclasses.replace(model, words=table, head=head)


def quantize(model: Model, recipe: str | Recipe | None = None, *, calibration: Any = None) -> Model:
    """The model with quantized blocks, and its other large weights in their computing dtype.

    Args:
        recipe: "fp8", "int8", "mixed" or a `Recipe`. By default it is "fp8", or "int8" on a GPU
            without float8, such as the A100.
        calibration: Texts, pairs of texts, or `(ids, padding_mask)` batches, which may also have
            token types. "mixed" needs it, "int8" is more accurate with it, and "fp8" ignores it.
    """
    require_model("model", model)
    if not isinstance(model.words, jax.Array | np.ndarray):
        raise ValueError("model must hold floats, but its word table is already quantized")
    recipe = as_recipe(
        _default_recipe(model) if recipe is None else recipe, calibration is not None
    )
    blocks = quantize_blocks(
        model.blocks,
        recipe,
        calibration=None if calibration is None else _stack_inputs(model, calibration),
        input_norm=model.embedding_norm,
    )
    model = _with_small_tables(model, recipe.format_at("embedding"))
    return dataclasses.replace(model, blocks=StackedBlocks.of(blocks))
