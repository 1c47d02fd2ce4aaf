"""The matmul in `jnp`, for its fallback and for its derivatives."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks, codec
from jaxkern.op import Arrays, Op
from jaxkern.ops import rows, tiling
from jaxkern.pytree import node
from jaxkern.qarray import Operand, QArray
from jaxkern.results import Result, ResultFormat

EXACT_INT8_DEPTH = 2**17 - 1  # The most products of 128 * 128 that int32 can add up.


def _factored(x: Operand) -> tuple[jax.Array, jax.Array | None]:
    """Values, and the scale of each row if it can be applied after the product."""
    if not isinstance(x, QArray):
        return x, None
    if x.offset is None and x.scale.shape[-1] == 1:
        return codec.codes_of(x), x.scale
    return codec.decode(x), None


def _in_turn(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same values, where what computes `weight` has to wait for `x`.

    On a CPU, XLA would first slice and widen all of a model's quantized weights. That takes the
    memory of the float32 model, and with few tokens up to ten times its time.
    """
    x, one = jax.lax.optimization_barrier((x, jnp.ones((), weight.dtype)))
    return x, weight * jax.lax.stop_gradient(one)


def _is_mostly_widening(x: jax.Array, weight: jax.Array) -> bool:
    """On a CPU, a float32 copy of 32 MiB takes longer than a product with up to 128 rows saves."""
    count, size = math.prod(x.shape[:-1]), weight.size
    return isinstance(count + size, int) and count <= 128 and 4 * size >= 2**25


def exact_product(x: Operand, weight: Operand) -> jax.Array:
    """`x @ weight.T` in float32, with no rounding of the operands."""
    (left, row_scale), (right, column_scale) = _factored(x), _factored(weight)
    floats = {values.dtype for values in (left, right) if values.dtype in checks.FLOATS}
    if left.dtype == right.dtype == checks.INT8 and x.shape[-1] <= EXACT_INT8_DEPTH:
        dtype, accumulator = checks.INT8, jnp.dtype(jnp.int32)
        # On a GPU, XLA's int8 matmul gives wrong sums for an odd depth (JAX 0.11.2).
        if extra := tiling.row_padding(x.shape[-1], dtype):
            padded = jax.tree.map(lambda codes: rows.pad_last(codes, extra), (left, right))
            left, right = jax.lax.optimization_barrier(padded)
    elif len(floats) == 2:
        dtype = accumulator = checks.F32
    else:  # Every code is exact in every float dtype.
        dtype, accumulator = next(iter(floats), checks.BF16), checks.F32

    def multiply(dtype: np.dtype) -> jax.Array:
        operands = left.astype(dtype), right.astype(dtype)
        if isinstance(weight, QArray):
            operands = jax.lax.platform_dependent(*operands, cpu=_in_turn, default=lambda *x: x)
        return jnp.einsum("...k,nk->...n", *operands, preferred_element_type=accumulator)

    if floats or dtype != checks.BF16 or _is_mostly_widening(left, right):
        product = multiply(dtype).astype(jnp.float32)
    else:  # On a CPU, codes take about 1.6 times as long in bfloat16.
        product = jax.lax.platform_dependent(
            cpu=lambda: multiply(checks.F32), default=lambda: multiply(dtype)
        )
    if row_scale is not None:
        product *= row_scale
    return product if column_scale is None else product * column_scale[:, 0]


@node
class MatmulSum(Op):
    """What a matmul's tangents come from.

    With a 16-bit result they are products of 16-bit floats, and so are the gradients. Those of the
    reference's float32 product would take twice as long.
    """

    x: Operand
    weight: Operand
    bias: jax.Array | None
    skip: Operand | None
    lengths: jax.Array | None
    out: ResultFormat

    batched = ("x",)

    def results(self) -> dict[str, Result]:
        return {"out": Result((*self.x.shape[:-1], self.weight.shape[0]), self.out)}

    def reference(self) -> Arrays:
        x, weight = rows.without_padding(self.x, self.lengths), self.weight
        if isinstance(weight, QArray) and x.dtype == self.out.dtype == checks.BF16:
            weight = codec.decode(weight).astype(checks.BF16)
        if x.dtype == weight.dtype == self.out.dtype:
            total = codec.decode(jnp.einsum("...k,nk->...n", x, weight))
        else:
            total = exact_product(x, weight)
        for term in (self.bias, self.skip):
            total = total if term is None else total + codec.decode(term)
        return {"out": cast(jax.Array, rows.without_padding(total, self.lengths))}
