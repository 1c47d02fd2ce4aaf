"""What the backward passes of the norm and of activations share."""

import math
from typing import Any, cast

import jax
import numpy as np

from jaxkern import checks, partitioning
from jaxkern.extension import custom_call
from jaxkern.ops import rows
from jaxkern.qarray import Operand
from jaxkern.results import Result, ResultFormat

_FEWEST_ROWS = 8  # For a block, so that its column sums are little beside them.


def obstacle(x: Operand) -> str | None:
    if found := rows.size_obstacle(x=x):
        return found
    if x.shape[-1] % 8 or math.prod(x.shape) == 0:
        return f"x is {x.shape}, and the backward kernel needs rows of a multiple of 8 columns"
    return None


def launch(
    handler: str,
    matrices: dict[str, Any],
    lengths: jax.Array | None,
    dtype: np.dtype,
    *,
    sums: int,
    blocks: int,
    vectors: dict[str, jax.Array | None] | None = None,
    **attributes: Any,
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient of the rows in `dtype`, and `[sums, width]` sums of its columns.

    Args:
        blocks: How many blocks, one below the other, fill the card.
    """
    x = matrices["x"]
    groups = partitioning.shards(rows.batch(x.shape, lengths))
    each, width = math.prod(x.shape[:-1]) // groups, x.shape[-1]
    period = 1 if lengths is None else x.shape[-2]
    shape = (groups, each // period, period, width)
    parts = min(-(-each // _FEWEST_ROWS), blocks)
    operands = jax.tree.map(lambda matrix: matrix.reshape(shape), matrices)
    operands["lengths"] = None if lengths is None else lengths.reshape(shape[:2])
    results = {
        "gradient": Result(shape, ResultFormat(dtype)),
        "sums": Result((groups, parts, sums, width), ResultFormat(checks.F32)),
    }
    written = custom_call(handler, operands | (vectors or {}), results, (groups,), **attributes)
    gradient, of_parts = (cast(jax.Array, written[name]) for name in results)
    return gradient.reshape(x.shape), of_parts.sum(axis=(0, 1))
