"""Descriptions of how to quantize blocks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxkern import checks
from jaxkern.block import SITES
from jaxkern.formats import Format, as_format

# For each site whose product joins the residual stream, the site that reads the stream before it.
READERS = {"attention_out": "qkv", "mlp_out": "mlp_in"}
_BY_SITE = {"weights": None, "activations": None, "scales": "token", "smooth": False}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to quantize blocks. Each of the first four is one value, or a dict by site.

    Attributes:
        weights: A `Format` or a dtype. None leaves a weight in the block's dtype.
        activations: Likewise, for each matmul's input.
        scales: Where an activation's scale comes from, unless its format has a static one. "token"
            measures it as the model runs. "bound" proves one from the weights wherever that is
            possible, and gives a post-norm block's float8 weight the scales with the least error.
            "calibrated" takes the largest value in the calibration data.
        smooth: Whether a quantized activation's large channels hand half of their size, on a log
            scale, to the weight. It needs calibration.
        residual: The format of the residual stream. Its scales come from where those of "qkv" do
            before attention, and those of "mlp_in" before the MLP.
        embedding: The format of a model's word table.
        fast_accumulation: See `linear`.
        layers: For a layer's index, the recipe or the name of one that takes this one's place.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> block.quantize(jk.Recipe(weights={"mlp_in": jnp.int8})).mlp_in.weight
    QArray(int8[128, 64], scale=[128, 1])
    """

    weights: Any = None
    activations: Any = None
    _: dataclasses.KW_ONLY
    scales: str | Mapping[str, str] = "token"
    smooth: bool | Mapping[str, bool] = False
    residual: Any = None
    embedding: Any = None
    fast_accumulation: bool = False
    layers: Mapping[int, "str | Recipe"] | None = None

    def __post_init__(self) -> None:
        checks.flag("fast_accumulation", self.fast_accumulation)
        for name in _BY_SITE:
            if isinstance(by_site := getattr(self, name), Mapping):
                for site in by_site:
                    checks.one_of(f"a site in {name}", site, SITES)
        self.format_at("embedding")
        for site in SITES:
            self._check_site(site)
        if self.smooth is True and not any(map(self.smooths, SITES)):
            raise ValueError("smooth needs a format in activations, got none")
        if not isinstance(self.layers, Mapping | None):
            raise TypeError(f"layers must be a dict by index, got {type(self.layers).__name__}")
        for index, recipe in (self.layers or {}).items():
            checks.whole("an index in layers", index, least=checks.INT32.min)
            recipe = as_recipe(recipe, name=f"layers[{index}]")
            if recipe.layers or recipe.embedding is not None:
                raise ValueError(f"layers[{index}] must not have layers or embedding of its own")

    def _check_site(self, site: str) -> None:
        scales = self.at("scales", site)
        checks.one_of("scales", scales, ("token", "bound", "calibrated"))
        self.format_at("weights", site)
        for name in ("activations", "residual") if site in READERS.values() else ("activations",):
            fmt = self.format_at(name, site)
            if fmt and scales != "token" and (fmt.full_range or not fmt.symmetric):
                raise ValueError(
                    f"{name} must be symmetric and without full_range for scales={scales!r}, "
                    f"got {fmt}"
                )
        asked = checks.flag("smooth", self.at("smooth", site))
        if asked and isinstance(self.smooth, Mapping) and not self.smooths(site):
            raise ValueError(f"smooth needs a format in activations at {site}, got none")

    @staticmethod
    def named(name: str, *, calibrated: bool = False) -> "Recipe":
        """The recipe that a name stands for, to change with `dataclasses.replace`.

        Args:
            calibrated: Whether there is calibration data, with which "int8" smooths.
        """
        checks.one_of("recipe", name, ("fp8", "int8", "mixed"))
        if name == "fp8":
            return Recipe(checks.FP8, checks.FP8, scales="bound", fast_accumulation=True)
        if name == "int8":
            return Recipe(checks.INT8, checks.INT8, smooth=calibrated)
        # A norm's kernel sees whole rows, so it measures their scales with no further pass.
        normed = {site: site in READERS.values() for site in SITES}
        codes = {site: checks.INT8 if normed[site] else checks.FP8 for site in SITES}
        scales = {site: "token" if normed[site] else "bound" for site in SITES}
        return Recipe(codes, codes, scales=scales, smooth=normed, fast_accumulation=True)

    def at(self, name: str, site: str | None) -> Any:
        value = getattr(self, name)
        by_site = name in _BY_SITE and isinstance(value, Mapping)
        return value.get(site, _BY_SITE[name]) if by_site else value

    def format_at(self, name: str, site: str | None = None) -> Format | None:
        value = self.at(name, site)
        fmt = None if value is None else as_format(name, value)
        if fmt and fmt.premultiply is not None:
            raise ValueError(f"{name} must not have premultiply, which changes the result")
        return fmt

    def smooths(self, site: str) -> bool:
        return bool(self.at("smooth", site) and self.format_at("activations", site))

    @property
    def needs_calibration(self) -> bool:
        """Apart from its `layers`."""
        formats = [(site, self.format_at("activations", site)) for site in SITES]
        formats += [(site, self.format_at("residual")) for site in READERS.values()]
        return any(map(self.smooths, SITES)) or any(
            fmt and fmt.scale is None and self.at("scales", site) == "calibrated"
            for site, fmt in formats
        )

    def by_layer(self, count: int, calibrated: bool) -> list["Recipe"]:
        recipes = [self] * count
        for index, recipe in (self.layers or {}).items():
            if not -count <= index < count:
                raise ValueError(f"an index in layers must be one of {count} blocks', got {index}")
            recipes[index] = as_recipe(recipe, calibrated)
        return recipes


def as_recipe(value: Any, calibrated: bool = False, name: str = "recipe") -> Recipe:
    if isinstance(value, Recipe):
        return value
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a Recipe or the name of one, got {value!r}")
    return Recipe.named(value, calibrated=calibrated)
