"""Blocks for quantization-aware training."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkern import codec
from jaxkern.block import SITES, Block, Norm
from jaxkern.block_formats import Statistics, under_recipe
from jaxkern.formats import Format
from jaxkern.ops.quantize import fake_quantize
from jaxkern.pytree import node, static
from jaxkern.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class _Constants:
    """They are no leaves, so that an optimizer's weight decay cannot change them."""

    recipe: Recipe = dataclasses.field(compare=False)
    seen: Statistics = dataclasses.field(compare=False, repr=False)
    digest: str  # Equal if blocks round alike.


def _digest(recipe: Recipe, seen: Statistics) -> str:
    names = ("weights", "activations", "residual")
    formats = [recipe.format_at(name, site) for name in names for site in SITES]
    leaves, tree = jax.tree.flatten((formats, seen))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError("with fake=True, a static scale must be known outside jit, got a tracer")
    values = [(np.shape(leaf), np.asarray(leaf, np.float32).tobytes()) for leaf in leaves]
    sources = [(recipe.at("scales", site), recipe.smooths(site)) for site in SITES]
    return hashlib.blake2b(repr((tree, sources, values)).encode(), digest_size=16).hexdigest()


def _fields(block: Block) -> dict[str, Any]:
    return {field.name: getattr(block, field.name) for field in dataclasses.fields(Block)}


@node
class FakeBlock(Block):
    """A float block that rounds as its recipe would, from `quantize_blocks(..., fake=True)`.

    Its leaves are those of the float block. Each call derives the scales from them anew, and rounds
    weights and activations with `fake_quantize`. Quantizing it again, with no new calibration, uses
    the one that it was trained with.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> block.quantize("int8", fake=True).qkv.weight.dtype
    dtype('float32')
    """

    constants: _Constants = static(kw_only=True)

    @classmethod
    def of(cls, block: Block, recipe: Recipe, seen: Statistics) -> "FakeBlock":
        return cls(**_fields(block), constants=_Constants(recipe, seen, _digest(recipe, seen)))

    def plain(self) -> Block:
        """The float block, which rounds nothing."""
        return Block(**_fields(self))


def calibration_of(blocks: Sequence[Block]) -> list[Statistics] | None:
    """What was measured for these blocks, if all are fake and calibrated."""
    seen = [block.constants.seen for block in blocks if isinstance(block, FakeBlock)]
    return seen if len(seen) == len(blocks) and all(each.shares for each in seen) else None


def for_one_call(
    blocks: Sequence[Block], input_norm: Norm | None, implementation: str | None
) -> list[Block]:
    """Gives each `FakeBlock` the rounded weights and the formats that its parameters now imply."""

    def rounded(weight: jax.Array, fmt: Format) -> jax.Array:
        return fake_quantize(codec.decode(weight), fmt, implementation=implementation)

    prepared = []
    for block in blocks:
        if isinstance(block, FakeBlock):
            constants = block.constants
            block = under_recipe(block, constants.recipe, constants.seen, input_norm, rounded)
        prepared.append(block)
        input_norm = block.mlp_norm if block.post_norm else None
    return prepared
