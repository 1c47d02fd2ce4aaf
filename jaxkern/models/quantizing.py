"""Applying a recipe to a whole model."""

import dataclasses
import itertools
import math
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
from jaxkern.models.batching import Shapes, arguments, chunks, text_batches
from jaxkern.models.head import Head
from jaxkern.models.model import Batch, Model, checked_batch, embeddings, part_of, require_model
from jaxkern.ops.norm import skip_layer_norm
from jaxkern.ops.quantize import quantize as quantize_array
from jaxkern.quantizing import quantize_blocks
from jaxkern.recipes import Recipe, as_recipe
from jaxkern.stacked import StackedBlocks

_SHAPES = Shapes(narrowest=64, factor=2, tokens=2048, call_cost=math.inf)  # Only full batches.


def _default_recipe(model: Model) -> str:
    is_for_gpu = dispatch.platform_of(model) == "cuda" or dispatch.planned()
    return "int8" if is_for_gpu and not dispatch.target_card().has_float8 else "fp8"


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
            size = None if isinstance(first[0], str) else 2
            texts = chunks("calibration", itertools.chain(first, items), size)
            tokenized = text_batches(model, part_of(model, "tokenizer"), texts, _SHAPES)
            calibration = (arguments(batch.tokens) for batch in tokenized)
        elif items is calibration:
            calibration = itertools.chain(first, items)
    for given in batches(calibration, ("ids", "padding_mask", "token_types")):
        batch = checked_batch(model, *given)
        yield _stack_input(model, batch), batch.real


def _with_small_tables(model: Model, fmt: Format | None) -> Model:
    """Casts the large weights outside the blocks to the dtypes that they are used in."""
    words, head = cast(jax.Array, model.words), model.head
    dtype = model.blocks[0].dtype
    if isinstance(head, Head):
        wanted = head.dtype or dtype
        if head.weight is None and fmt:
            head = dataclasses.replace(head, weight=words)
        elif head.weight is None and wanted != dtype:
            dtype = words.dtype
        head = jax.tree.map(lambda leaf: jnp.asarray(leaf, wanted) if leaf.ndim > 1 else leaf, head)
    table = quantize_array(words, fmt) if fmt else jnp.asarray(words, dtype)
    return dataclasses.replace(model, words=table, head=head)


def quantize(
    model: Model, recipe: str | Recipe | None = None, *, calibration: Any = None, fake: bool = False
) -> Model:
    """The model with quantized blocks, and its other large weights in their computing dtype.

    Args:
        recipe: "fp8", "int8", "mixed" or a `Recipe`. By default it is "fp8", or "int8" on a GPU
            without float8, such as the A100.
        calibration: Texts, pairs of texts, or `(ids, padding_mask)` batches, which may also have
            token types. "mixed" needs it, "int8" is more accurate with it, and "fp8" ignores it.
        fake: For training. The blocks become `FakeBlock`s, and every parameter stays as it is.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> jk.models.quantize(model, "int8").blocks[0].qkv.weight.dtype
    dtype('int8')
    """
    require_model("model", model)
    if not isinstance(model.words, jax.Array | np.ndarray):
        raise ValueError("model must hold floats, but its word table is already quantized")
    recipe = _default_recipe(model) if recipe is None else recipe
    embedding = as_recipe(recipe).format_at("embedding")
    if fake and embedding:
        raise ValueError("with fake=True the recipe must have no embedding: only blocks round")
    blocks = quantize_blocks(
        model.blocks,
        recipe,
        calibration=None if calibration is None else _stack_inputs(model, calibration),
        input_norm=model.embedding_norm,
        fake=fake,
    )
    if fake:
        return dataclasses.replace(model, blocks=blocks)
    model = _with_small_tables(model, embedding)
    return dataclasses.replace(model, blocks=StackedBlocks.of(blocks))
