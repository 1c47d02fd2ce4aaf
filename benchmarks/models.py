"""Whole encoders with generated weights, through `jax.jit` of the public call, with a mask."""

from collections.abc import Iterator

import numpy as np

import jaxkern as jk
from benchmarks.accuracy import WEIGHT_ONLY
from jaxkern.demo import encoders

_RECIPES = {"calibrated int8": "int8", "mixed": "mixed"} | WEIGHT_ONLY
_SIZES = {"base": (12, 768, 12), "large": (24, 1024, 16)}
# The batch, the longest sequence and the shortest.
_BATCHES = {
    "base": [
        (256, 128, 128),
        (256, 128, 32),
        (64, 512, 512),
        (64, 512, 32),
        (16, 128, 32),
        (1, 128, 128),
    ],
    "large": [(64, 384, 384)],
}


def reports() -> Iterator[str]:
    random = np.random.default_rng(0)
    for size, batches in _BATCHES.items():
        model = encoders.generated(*_SIZES[size])
        calibration = random.integers(len(model.words), size=(16, 128))
        more = {
            name: jk.models.quantize(model, recipe, calibration=calibration)
            for name, recipe in _RECIPES.items()
        }
        for batch, length, shortest in batches:
            ids = random.integers(len(model.words), size=(batch, length))
            real = np.arange(length) < random.integers(shortest, length + 1, size=(batch, 1))
            measurements = encoders.compare(model, ids, real, 1.5, more)
            title = f"BERT-{size}, {batch} x {length}, {real.mean():.0%} real"
            yield f"{title}\n{encoders.report(measurements)}"
