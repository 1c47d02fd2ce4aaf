"""Whole encoders with generated weights, through `jax.jit` of the public call, with a mask."""

from collections.abc import Iterator

import numpy as np

from jaxkern.demo import encoders

_SIZES = {"base": (12, 768, 12), "large": (24, 1024, 16)}
_BATCHES = (("base", 256, 128), ("base", 64, 512), ("base", 1, 128), ("large", 64, 384))


def reports() -> Iterator[str]:
    for size, batch, length in _BATCHES:
        model = encoders.generated(*_SIZES[size])
        ids = np.random.default_rng(0).integers(len(model.words), size=(batch, length))
        measurements = encoders.compare(model, ids, np.ones(ids.shape, bool), duration=1.5)
        yield f"BERT-{size}, {batch} x {length}\n{encoders.report(measurements)}"
