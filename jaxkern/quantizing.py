"""Applying a recipe to blocks."""

from collections.abc import Sequence
from typing import Any

from jaxkern import checks
from jaxkern.block import SITES, Block, Dense, Norm
from jaxkern.block_formats import Statistics, under_recipe
from jaxkern.bounds import Ranges
from jaxkern.calibration import measure
from jaxkern.fake import FakeBlock, calibration_of
from jaxkern.ops.quantize import quantize
from jaxkern.qarray import QArray
from jaxkern.recipes import Recipe, as_recipe
from jaxkern.stacked import as_blocks


def _require_floats(block: Block) -> None:
    for site in SITES:
        dense: Dense = getattr(block, site)
        if isinstance(dense.weight, QArray) or dense.input_format or dense.skip_format:
            raise ValueError(f"blocks must hold floats, but {site} is already quantized")


def quantize_blocks(
    blocks: Sequence[Block],
    recipe: str | Recipe = "fp8",
    *,
    calibration: Any = None,
    input_norm: Norm | None = None,
    fake: bool = False,
) -> list[Block]:
    """Quantizes blocks for `transformer_stack`.

    With "fp8", the scales of a post-norm block are proven from the norm before it, so run the
    blocks together and in this order.

    Args:
        recipe: "fp8", "int8", "mixed" or a `Recipe`.
        calibration: Inputs of the stack: an `x`, a pair `(x, padding_mask)`, or an iterable of
            them. "mixed" needs it, "int8" smooths if it has it, and "fp8" has no use for it.
        input_norm: The norm whose result is the stack's input, if there is one. Without it, the
            first post-norm block measures its attention's scales for each token.
        fake: For training. Gives `FakeBlock`s, which keep their float parameters and round them
            on each call. They take the norm before them from the call, and not from `input_norm`.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> jk.quantize_blocks([block, block], "fp8")[1].qkv.weight
    QArray(float8_e4m3fn[192, 64], scale=[192, 1])
    """
    given = list(as_blocks(blocks))
    measured = calibration_of(given) if calibration is None else None
    calibrated = calibration is not None or measured is not None
    recipes = as_recipe(recipe, calibrated).by_layer(len(given), calibrated)
    blocks = [block.plain() if isinstance(block, FakeBlock) else block for block in given]
    for block in blocks:
        _require_floats(block)
    if not any(each.needs_calibration for each in recipes):
        measured = [Statistics(Ranges({}, {}), {})] * len(blocks)
    elif measured is None:
        if calibration is None:
            raise ValueError(
                "calibration is needed by a recipe that smooths or has calibrated scales, got "
                'None; "fp8" and "int8" need no data'
            )
        measured = measure(blocks, calibration)
    if checks.flag("fake", fake):
        return list(map(FakeBlock.of, blocks, recipes, measured))

    quantized = []
    for block, of_layer, seen in zip(blocks, recipes, measured, strict=True):
        quantized.append(under_recipe(block, of_layer, seen, input_norm, quantize))
        input_norm = block.mlp_norm if block.post_norm else None
    return quantized
