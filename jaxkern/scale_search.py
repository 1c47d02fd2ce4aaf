"""Choosing the scales at which a weight loses least to float8."""

import jax
import jax.numpy as jnp

from jaxkern import checks, codec
from jaxkern.formats import Format
from jaxkern.pytree import unchecked_replace

_CANDIDATES = 32  # In an octave, after which float8's grid repeats.


@jax.jit
def best_format(weight: jax.Array, importance: jax.Array) -> Format:
    """For each row, the scale up to twice the measured one with the least squared error.

    The exponent has range to spare, so a larger scale costs nothing, and moves the values to other
    places between the codes. `importance` weighs the columns' errors.
    """
    weight, measured = codec.decode(weight), Format(checks.FP8)
    least = codec.encode(weight, measured).scale

    def factor_of(candidate: jax.Array) -> jax.Array:
        return 2 ** (candidate.astype(jnp.float32) / _CANDIDATES)

    def error(candidate: jax.Array) -> jax.Array:
        factor = factor_of(candidate)
        codes = weight / (least * factor)
        rounded = jax.lax.reduce_precision(codes, exponent_bits=8, mantissa_bits=3)
        return (jnp.square((rounded - codes) * factor) * importance[None]).sum(axis=-1)

    best = factor_of(jax.lax.map(error, jnp.arange(_CANDIDATES)).argmin(axis=0))
    return unchecked_replace(measured, scale=least * best[:, None])
