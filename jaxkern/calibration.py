"""Measuring blocks' activations on data."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks, codec
from jaxkern.block import Block
from jaxkern.block_formats import Statistics
from jaxkern.bounds import Ranges
from jaxkern.forward import Forward
from jaxkern.layout import Layout
from jaxkern.stacked import require_width


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _is_one_batch(calibration: Any) -> bool:
    if not isinstance(calibration, tuple | list) or not calibration:
        return _is_array(calibration)
    first, *rest = calibration
    like_first = (_is_array(x) and np.ndim(x) == np.ndim(first) for x in rest)
    is_floats = _is_array(first) and jnp.issubdtype(np.asarray(first).dtype, jnp.floating)
    return not (rest and all(like_first)) if is_floats else _is_array(first)


def batches(calibration: Any, names: Sequence[str]) -> Iterator[list[Any]]:
    """A value for each name, from one batch or from an iterable of them.

    A batch is an array, or a tuple of the first few of `names`, of which the second is a mask.
    """
    form = f"({', '.join(names)})"
    if _is_one_batch(calibration):
        calibration = [calibration]
    if isinstance(calibration, Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must hold {form} batches, got {type(calibration).__name__}")
    for batch in calibration:
        batch = (batch,) if _is_array(batch) else batch
        fits = isinstance(batch, tuple | list) and 0 < len(batch) <= len(names)
        if not fits or np.ndim(batch[0]) == 0:
            raise TypeError(f"a batch in calibration must be {form}, got {reprlib.repr(batch)}")
        batch = list(batch) + [None] * (len(names) - len(batch))
        if batch[1] is not None and not np.isin(batch[1], (0, 1)).all():
            raise ValueError(
                f"a batch in calibration must be {form}, got a second array with values other "
                "than 0 and 1, which is no padding_mask"
            )
        yield batch


@jax.jit
def _measure(block: Block, x: jax.Array, real: jax.Array) -> tuple[jax.Array, Statistics]:
    """The block's result, and statistics whose shares are still sums."""
    layout = Layout(real.shape, real).packed(x, None)
    forward = Forward(layout, None)
    x = layout.leave(forward([block], layout.enter(x)))

    def magnitudes(values: jax.Array) -> jax.Array:
        return jnp.abs(codec.decode(layout.leave(values))).reshape(-1, values.shape[-1])

    def cubed_shares(rows: jax.Array) -> jax.Array:
        largest = rows.max(axis=-1, keepdims=True)
        return ((rows / jnp.where(largest == 0, 1, largest)) ** 3).sum(axis=0)

    inputs, skips = jax.tree.map(magnitudes, (forward.inputs[0], forward.skips[0]))
    largest = jax.tree.map(lambda rows: rows.max(axis=0), Ranges(inputs, skips))
    return x, Statistics(largest, jax.tree.map(cubed_shares, inputs))


def _joined(a: Statistics, b: Statistics) -> Statistics:
    largest = jax.tree.map(np.maximum, a.largest, b.largest)
    return Statistics(largest, jax.tree.map(np.add, a.shares, b.shares))


def measure(blocks: Sequence[Block], calibration: Any) -> list[Statistics]:
    """Over the real tokens of all batches. One block at a time runs, so like ones compile once."""
    totals: list[Statistics] = []
    tokens = 0
    for x, mask in batches(calibration, ("x", "padding_mask")):
        x = checks.floats("x in calibration", x)
        checks.rank("x in calibration", x.shape, 2, "[batch, length, hidden]")
        require_width(blocks, x)
        real = checks.padding_mask(mask, x.shape[:-1])
        real = jnp.ones(x.shape[:-1], bool) if real is None else real
        count = real.sum()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((blocks, x, count))):
            raise TypeError("calibration needs values, so quantize outside jit, grad and vmap")
        if not count:
            continue
        tokens += int(count)
        measured = []
        for block in blocks:
            x, of_block = _measure(block, x, real)
            measured.append(jax.device_get(of_block))
        totals = list(map(_joined, totals, measured)) if totals else measured
    if not tokens:
        raise ValueError("calibration must hold at least one real token, got none")
    for layer, of_block in enumerate(totals):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(of_block)):
            raise ValueError(f"calibration gave NaN or infinity in layer {layer}")
    return [t._replace(shares=jax.tree.map(lambda sums: sums / tokens, t.shares)) for t in totals]
