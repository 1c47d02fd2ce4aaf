"""Quantizing blocks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxkern import bounds, checks, codec
from jaxkern.block import SITES, Block, Dense, Norm, as_blocks
from jaxkern.formats import Format, as_format
from jaxkern.ops.quantize import quantize
from jaxkern.qarray import QArray


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to quantize a block. Each of the first three is one value, or a dict by site.

    Attributes:
        weights: A `Format` or a dtype. None leaves a weight in the block's dtype.
        activations: Likewise, for each matmul's input.
        scales: Where an activation's scale comes from, unless its format has a static one:
            "token" measures it, and "bound" proves one from the weights wherever that is possible.
        fast_accumulation: See `linear`.
    """

    weights: Any = None
    activations: Any = None
    _: dataclasses.KW_ONLY
    scales: str | Mapping[str, str] = "token"
    fast_accumulation: bool = False

    def __post_init__(self) -> None:
        checks.flag("fast_accumulation", self.fast_accumulation)
        for name in ("weights", "activations", "scales"):
            if isinstance(by_site := getattr(self, name), Mapping):
                for site in by_site:
                    checks.one_of(f"a site in {name}", site, SITES)
        for site in SITES:
            checks.one_of("scales", self.scales_at(site), ("token", "bound"))
            for name in ("weights", "activations"):
                fmt = self.format_at(name, site)
                if fmt is not None and fmt.premultiply is not None:
                    raise ValueError(f"{name} must not have premultiply, which changes the result")

    def format_at(self, name: str, site: str) -> Format | None:
        value = getattr(self, name)
        value = value.get(site) if isinstance(value, Mapping) else value
        return None if value is None else as_format(name, value)

    def scales_at(self, site: str) -> str:
        return self.scales.get(site, "token") if isinstance(self.scales, Mapping) else self.scales


NAMED = {
    "fp8": Recipe(checks.FP8, checks.FP8, scales="bound", fast_accumulation=True),
    "int8": Recipe(checks.INT8, checks.INT8),
}


def _with_quantized_weights(block: Block, recipe: Recipe) -> Block:
    sites: dict[str, Any] = {}
    for site in SITES:
        dense: Dense = getattr(block, site)
        if isinstance(dense.weight, QArray) or dense.input_format is not None:
            raise ValueError(f"blocks must hold floats, but {site} is already quantized")
        fmt = recipe.format_at("weights", site)
        weight = dense.weight.astype(block.dtype) if fmt is None else quantize(dense.weight, fmt)
        sites[site] = Dense(weight, dense.bias)
    return dataclasses.replace(block, **sites, fast_accumulation=recipe.fast_accumulation)


def _with_input_formats(block: Block, recipe: Recipe, input_norm: Norm | None) -> Block:
    bounded = [site for site in SITES if recipe.scales_at(site) == "bound"]
    limits = bounds.input_bounds(block, input_norm) if bounded else {}
    sites: dict[str, Any] = {}
    for site in SITES:
        fmt = recipe.format_at("activations", site)
        if fmt is not None and fmt.scale is None and site in bounded and site in limits:
            scale = limits[site] / codec.code_range(fmt)[1]
            fmt = dataclasses.replace(fmt, scale=jnp.where(scale == 0, 1, scale))
        sites[site] = dataclasses.replace(getattr(block, site), input_format=fmt)
    return dataclasses.replace(block, **sites)


def quantize_blocks(
    blocks: Sequence[Block], recipe: str | Recipe, *, input_norm: Norm | None = None
) -> list[Block]:
    """Quantizes blocks for `transformer_stack`, without any data.

    With "fp8", the scales of a post-norm block are proven from the norm before it, so run the
    blocks together and in this order.

    Args:
        recipe: "fp8", "int8" or a `Recipe`.
        input_norm: The norm whose result is the stack's input, if there is one. Without it, the
            first post-norm block measures its attention's scales for each token.
    """
    if not isinstance(recipe, Recipe):
        checks.one_of("recipe", recipe, tuple(NAMED))
        recipe = NAMED[recipe]
    quantized = []
    for block in as_blocks(blocks):
        # Weights come first, because a bound holds only for the weights that it was proven from.
        block = _with_quantized_weights(block, recipe)
        quantized.append(_with_input_formats(block, recipe, input_norm))
        input_norm = block.mlp_norm if block.post_norm else None
    return quantized
