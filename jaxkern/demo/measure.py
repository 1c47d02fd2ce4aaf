"""Time and error."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import codec


def wall_seconds(f: Callable[..., Any], *args: Any, duration: float = 1.5) -> float:
    """The time of one call among about `duration` seconds of queued ones.

    A GPU slows down under sustained load, so this is more than the sum of its kernels.
    """

    def average(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = f(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    average(1)  # Compiles.
    return average(max(1, round(duration / average(2))))


@jax.jit
def relative_error(got: Any, expected: Any, where: Any = True) -> jax.Array:
    """`|got - expected| / |expected|` of arrays or QArrays, where `where` is true."""
    got, expected = (jnp.where(where, codec.decode(x), 0) for x in (got, expected))
    return jnp.linalg.norm((got - expected).ravel()) / jnp.linalg.norm(expected.ravel())
