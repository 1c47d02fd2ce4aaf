"""One block under a recipe: its rounded weights, and the formats of its activations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxkern import bounds, checks, codec
from jaxkern.block import SITES, Block, Dense, Norm
from jaxkern.bounds import Ranges
from jaxkern.formats import Format
from jaxkern.meshes import leading, resharded
from jaxkern.qarray import Operand
from jaxkern.recipes import READERS, Recipe
from jaxkern.scale_search import best_format

Rounder = Callable[[Any, Format], Operand]

# No channel counts as smaller than this share of the mean. One that the calibration data left
# idle would otherwise be magnified until it swamps the others.
_LEAST_SIZE = 1 / 16


class Statistics(NamedTuple):
    """Those of one block."""

    largest: Ranges
    # By site, how near each channel of the input tends to come to the largest of its token. It is
    # the mean cube of that share: a cube lets the few tokens count in which a GELU is active.
    shares: dict[str, jax.Array]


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
    sizes = jnp.abs(stop_gradient(weight))
    premultiply = jnp.sqrt(floored(sizes.max(axis=0)) / floored(largest))
    if is_measured:
        usual = floored(jnp.sqrt(jnp.square(sizes).mean(axis=0))) / floored(jnp.cbrt(shares))
        premultiply = jnp.sqrt(premultiply * jnp.sqrt(usual))
    return weight / premultiply[None], resharded(premultiply, leading(weight, 0))


def _importance(block: Block, site: str, input_norm: Norm | None, fmt: Format | None) -> jax.Array:
    """How much an error in each column of a site's weight is likely to matter."""
    sizes = jnp.ones(getattr(block, site).weight.shape[1], jnp.float32)
    if norm := bounds.norms_before(block, input_norm).get(site):
        # A channel with a large gamma tends to be large before the norm too.
        sizes = jnp.square(bounds.of_norm(norm))
    if fmt and fmt.premultiply is not None:
        sizes *= fmt.premultiply
    return jnp.square(sizes / sizes.max())


def _with_rounded_weights(
    block: Block, recipe: Recipe, seen: Statistics, input_norm: Norm | None, rounded: Rounder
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
            importance = _importance(block, site, input_norm, input_format)
            fmt = best_format(*stop_gradient((weight, importance)))
        sites[site] = Dense(
            rounded(weight, fmt) if fmt else jnp.asarray(weight, block.dtype),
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
        sources["bound"] = bounds.proven_ranges(*stop_gradient((block, input_norm)))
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


def under_recipe(
    block: Block, recipe: Recipe, seen: Statistics, input_norm: Norm | None, rounded: Rounder
) -> Block:
    """Scales and smoothing are constants, so a gradient passes through `rounded` alone.

    Args:
        input_norm: The norm whose result is the block's input, if there is one.
    """
    # Weights come first, because a bound holds only for the weights that it was proven from.
    block = _with_rounded_weights(block, recipe, seen, input_norm, rounded)
    return _with_static_scales(block, recipe, seen.largest, input_norm)
