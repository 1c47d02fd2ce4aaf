"""Measuring the ranges of blocks' activations on data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks, codec
from jaxkern.block import Block
from jaxkern.bounds import Ranges
from jaxkern.forward import Forward
from jaxkern.layout import Layout
from jaxkern.stacked import require_width


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def batches(calibration: Any, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Tuples with an entry for each name, from one batch or from an iterable of them.

    A batch is an array, or a tuple of the first few of `names`, of which the second is a mask.
    """
    form = f"({', '.join(names)})"
    is_one = _is_array(calibration) or (
        isinstance(calibration, tuple | list)
        and 0 < len(calibration) <= len(names)
        and _is_array(calibration[0])
        and all(not jnp.issubdtype(x.dtype, jnp.floating) for x in calibration[1:] if _is_array(x))
    )
    if not is_one and (
        isinstance(calibration, dict | str) or not isinstance(calibration, Iterable)
    ):
        raise TypeError(f"calibration must hold {form} batches, got {type(calibration).__name__}")
    for batch in [calibration] if is_one else calibration:
        batch = (batch,) if _is_array(batch) else batch
        if not isinstance(batch, tuple | list) or not 0 < len(batch) <= len(names):
            raise TypeError(f"a batch in calibration must be {form}, got {type(batch).__name__}")
        first, mask, *rest = list(batch) + [None] * (len(names) - len(batch))
        if mask is not None and not np.isin(mask, (0, 1)).all():
            raise ValueError(
                f"a batch in calibration must be {form}, got a padding_mask with values other "
                "than 0 and 1; put each of several batches in a tuple"
            )
        yield first, mask, *rest


@jax.jit
def _measure(block: Block, x: jax.Array, real: jax.Array) -> tuple[jax.Array, Ranges]:
    layout = Layout(real.shape, real).packed(x, None)
    forward = Forward(layout, None)
    x = layout.leave(forward([block], layout.enter(x)))

    def largest(values: jax.Array) -> jax.Array:
        magnitudes = jnp.abs(codec.decode(layout.leave(values)))
        return magnitudes.reshape(-1, values.shape[-1]).max(axis=0)

    return x, jax.tree.map(largest, Ranges(*forward.inputs, *forward.skips))  # type: ignore[arg-type]


def measure_ranges(blocks: Sequence[Block], calibration: Any) -> list[Ranges]:
    """Over the real tokens of all batches. One block at a time runs, so like ones compile once."""
    ranges: list[Ranges] = []
    for x, mask in batches(calibration, ("x", "padding_mask")):
        x = checks.floats("x in calibration", x)
        checks.rank("x in calibration", x.shape, 2, "[batch, length, hidden]")
        require_width(blocks, x)
        real = checks.padding_mask(mask, x.shape[:-1])
        real = jnp.ones(x.shape[:-1], bool) if real is None else real
        if not real.any():
            continue
        measured = []
        for block in blocks:
            x, of_block = _measure(block, x, real)
            measured.append(jax.device_get(of_block))
        ranges = jax.tree.map(np.maximum, ranges, measured) if ranges else measured
    if not ranges:
        raise ValueError("calibration must hold at least one real token, got none")
    for layer, of_block in enumerate(ranges):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(of_block)):
            raise ValueError(f"calibration gave NaN or infinity in layer {layer}")
    return ranges
