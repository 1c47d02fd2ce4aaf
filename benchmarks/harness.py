"""Times one op beside its baseline, and checks its result."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern.demo import measure


class Case(NamedTuple):
    name: str
    op: functools.partial  # Takes `args` and `implementation`.
    args: tuple[Any, ...]
    baseline: Callable[..., Any]  # The best that plain JAX can do for the same job.
    baseline_args: tuple[Any, ...] | None = None  # By default `args`.
    compared: jax.Array | None = None  # The rows of the results that are defined, if not all.


HEADER = ("op", "JAX, µs", "jaxkern, µs", "speed", "ran as", "off the reference")


def normal(seed: int, *shape: int, deviation: float = 1.0) -> jax.Array:
    return (deviation * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def microseconds(f: Callable[..., Any], *args: Any) -> float:
    """On a GPU, the summed time of every kernel of one jitted call, as the median of 7."""
    if jax.default_backend() != "gpu":
        return 1e6 * measure.wall_seconds(jax.jit(f), *args, duration=0.2)
    from jax.experimental.mosaic.gpu.profiler import Cupti

    _, milliseconds = Cupti(finalize=False).measure(jax.jit(f), iterations=7)(*args)
    return 1e3 * statistics.median(milliseconds)


def _results(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, jk.QArray))


def run(case: Case) -> tuple[str, ...]:
    got = jax.jit(case.op)(*case.args)
    expected = jax.jit(functools.partial(case.op, implementation="xla"))(*case.args)
    if case.compared is not None:
        got, expected = jax.tree.map(lambda x: x[case.compared], (got, expected))
    error = float(
        jnp.max(jnp.stack(list(map(measure.relative_error, _results(got), _results(expected)))))
    )
    # Two float8 results that round differently are 6% apart in that value, but few of them do.
    if not error < 0.02:
        raise AssertionError(f"{case.name} is {error:.1%} off its reference")
    ours = microseconds(case.op, *case.args)
    theirs = microseconds(case.baseline, *(case.baseline_args or case.args))
    ran = "+".join(sorted({step.implementation for step in jk.explain(case.op, *case.args)}))
    return case.name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x", ran, f"{error:.0e}"
