"""Timing."""

import time
from collections.abc import Callable
from typing import Any

import jax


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


def compile_seconds(jitted: Any, *args: Any) -> float:
    """With tracing and lowering. It is near 0 if the program is in a cache."""
    start = time.perf_counter()
    jitted.lower(*args).compile()
    return time.perf_counter() - start
