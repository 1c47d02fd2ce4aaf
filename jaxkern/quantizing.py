"""Applying a recipe to blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import bounds, checks, codec
from jaxkern.block import SITES, Block, Dense, Norm
from jaxkern.bounds import Ranges
from jaxkern.calibration import Statistics, measure
from jaxkern.formats import Format
from jaxkern.ops.quantize import quantize
from jaxkern.qarray import QArray
from jaxkern.recipes import READERS, Recipe, as_recipe
from jaxkern.scale_search import best_format
from jaxkern.stacked import as_blocks

# No channel counts as smaller than this share of the mean. One that the calibration data left
# idle would otherwise be magnified until it swamps the others.
_LEAST_SIZE = 1 / 16


@functools.partial(jax.jit, static_argnames="is_measured")
def _smoothed(
    weight: jax.Array, largest: jax.Array, shares: jax.Array, is_measured: bool
) -> tuple[jax.Array, jax.Array]:
    """The weight and the input's `premultiply` that give each channel the same size in both.

    A static scale has to span a channel's largest value. A measured one follows each token, so a
    channel's usual size counts too. That alone would neglect the few tokens that all attend to.
    """

    def floored(sizes: jax.Array) -> jax.Array:
        least = _LEAST_SIZE * sizes.mean()
        return jnp.maximum(sizes, jnp.where(least > 0, least, 1))

    weight = codec.decode(weight)
    premultiply = jnp.sqrt(floored(jnp.abs(weight).max(axis=0)) / floored(largest))
    if is_measured:
        usual = floored(jnp.sqrt(jnp.square(weight).mean(axis=0))) / floored(jnp.cbrt(shares))
        premultiply = jnp.sqrt(premultiply * jnp.sqrt(usual))
    return weight / premultiply[None], premultiply


def _importance(block: Block, site: str, input_norm: Norm | None, fmt: Format | None) -> jax.Array:
    """How much an error in each column of a site's weight is likely to matter."""
    sizes = jnp.ones(getattr(block, site).weight.shape[1], jnp.float32)
    if norm := bounds.norms_before(block, input_norm).get(site):
        # A channel with a large gamma tends to be large before the norm too.
        sizes = jnp.square(bounds.of_norm(norm))
    if fmt and fmt.premultiply is not None:
        sizes *= fmt.premultiply
    return jnp.square(sizes / sizes.max())


def _with_quantized_weights(
    block: Block, recipe: Recipe, seen: Statistics, input_norm: Norm | None
) -> Block:
    """Its activations have their formats, but not yet their static scales."""
    sites: dict[str, Any] = {}
    for site in SITES:
        dense: Dense = getattr(block, site)
        weight, input_format = dense.weight, recipe.format_at("activations", site)
        if input_format and recipe.smooths(site):
            is_measured = input_format.scale is None and recipe.at("scales", site) == "token"
            sizes = seen.largest.inputs[site], seen.shares[site]
            weight, premultiply = _smoothed(weight, *sizes, is_measured)
            input_format = dataclasses.replace(input_format, premultiply=premultiply)
        fmt = recipe.format_at("weights", site)
        by_channel = fmt and fmt.dtype == checks.FP8 and fmt.scale is None and not fmt.group_size
        # In a pre-norm model, the smaller error of the weights did not reach the predictions.
        if by_channel and block.post_norm and recipe.at("scales", site) == "bound":
            fmt = best_format(weight, _importance(block, site, input_norm, input_format))
        sites[site] = Dense(
            quantize(weight, fmt) if fmt else jnp.asarray(weight, block.dtype),  # type: ignore[arg-type]
            dense.bias,
            input_format,
            recipe.format_at("residual") if site in READERS else None,
        )
    return dataclasses.replace(block, **sites, fast_accumulation=recipe.fast_accumulation)


def _scaled(fmt: Format | None, ranges: jax.Array | None) -> Format | None:
    """With the one static scale that spans these channels, unless it has one or they are None."""
    if fmt is None or fmt.scale is not None or ranges is None:
        return fmt
    if fmt.premultiply is not None:
        ranges = ranges * fmt.premultiply
    scale = jnp.max(ranges) / codec.code_range(fmt)[1]
    return dataclasses.replace(fmt, scale=jnp.where(scale == 0, 1, scale))


def _with_static_scales(
    block: Block, recipe: Recipe, calibrated: Ranges, input_norm: Norm | None
) -> Block:
    sources = {"token": Ranges({}, {}), "calibrated": calibrated}
    if any(recipe.at("scales", site) == "bound" for site in SITES):
        sources["bound"] = bounds.proven_ranges(block, input_norm)
    sites: dict[str, Any] = {}
    for site in SITES:
        dense: Dense = getattr(block, site)
        of_input = sources[recipe.at("scales", site)].inputs.get(site)
        of_skip = sources[recipe.at("scales", READERS.get(site, site))].skips.get(site)
        sites[site] = dataclasses.replace(
            dense,
            input_format=_scaled(dense.input_format, of_input),
            skip_format=_scaled(dense.skip_format, of_skip),
        )
    return dataclasses.replace(block, **sites)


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
    """
    recipe = as_recipe(recipe, calibrated=calibration is not None)
    blocks = list(as_blocks(blocks))
    recipes = recipe.by_layer(len(blocks), calibrated=calibration is not None)
    for block in blocks:
        _require_floats(block)
    measured = [Statistics(Ranges({}, {}), {})] * len(blocks)
    if any(each.needs_calibration for each in recipes):
        if calibration is None:
            raise ValueError(
                "calibration is needed by a recipe that smooths or has calibrated scales, got "
                'None; "fp8" and "int8" need no data'
            )
        measured = measure(blocks, calibration)

    quantized = []
    for block, of_layer, seen in zip(blocks, recipes, measured, strict=True):
        # Weights come first, because a bound holds only for the weights that it was proven from.
        block = _with_quantized_weights(block, of_layer, seen, input_norm)
        quantized.append(_with_static_scales(block, of_layer, seen.largest, input_norm))
        input_norm = block.mlp_norm if block.post_norm else None
    return quantized
