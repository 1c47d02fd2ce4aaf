"""A matmul's quantized weight beside 16-bit activations, in the forms that kernels take."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.dispatch import Card
from jaxkern.ops import weight_only_plan
from jaxkern.ops.quantize import as_floats
from jaxkern.ops.tiling import Problem, Tiling
from jaxkern.qarray import Operand, QArray, assemble

# A row's values reach up to twice this. Scales must fit float16 even after ffi/linear/weight_only/
# has multiplied them by 512.
_LARGEST = 256
_LEAST_GROUP = 32  # kLeastGroup in ffi/linear/linear.h


def _span(weight: QArray) -> int:
    has_groups = any(term.shape[-1] > 1 for term in jax.tree.leaves((weight.scale, weight.offset)))
    return math.gcd(weight_only_plan.STAGE_DEPTH, has_groups * (weight.group_size or 0))


def register_obstacle(weight: QArray) -> str | None:
    """Why no kernel can dequantize this weight in its registers."""
    if weight.dtype == checks.FP8:
        return "is float8"
    if weight.shape[1] % _LEAST_GROUP or _span(weight) % _LEAST_GROUP:
        return f"has rows or groups that are no multiple of {_LEAST_GROUP}"
    return None


def tiling_for(weight: QArray, problem: Problem, card: Card, saving: float = 0) -> Tiling | None:
    """None if the matmul takes a copy from `expanded` instead."""
    if register_obstacle(weight):
        return None
    bits = jax.dtypes.itemsize_bits(weight.dtype)
    return weight_only_plan.plan(problem, bits, _span(weight), card, saving)


def for_rounding(weight: QArray, dtype: np.dtype) -> tuple[QArray, jax.Array | None]:
    """A weight that loses little in `dtype`, and the scale that its rows then lack.

    Bare codes lose nothing. Other values are brought into float16's range, by a power of two.
    """
    if weight.offset is None and weight.scale.shape[-1] == 1:
        return assemble(weight.qvalue, jnp.ones((1, 1), jnp.float32)), weight.scale
    if dtype != checks.F16:
        return weight, None
    offset = 0 if weight.offset is None else weight.offset
    limits = jnp.finfo(weight.dtype) if weight.dtype == checks.FP8 else jnp.iinfo(weight.dtype)
    largest = (jnp.abs(weight.scale) * -float(limits.min) + jnp.abs(offset)).max(-1, keepdims=True)
    power = jax.lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
    unit = jnp.maximum(jax.lax.bitcast_convert_type(power, jnp.float32), 2.0**-100) / _LARGEST
    scale, offset = jax.tree.map(lambda term: term / unit, (weight.scale, weight.offset))
    return assemble(weight.qvalue, scale, offset, weight.group_size), unit


def expanded(weight: QArray, dtype: np.dtype, card: Card) -> Operand:
    """A temporary copy in `dtype`. As a QArray it holds floats, which only a matmul takes."""
    rounded, scale = for_rounding(weight, dtype)
    values = as_floats(rounded, dtype, card)
    return values if scale is None else assemble(values, scale)
