"""Times ops beside their baselines, and checks their results."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern import codec
from jaxkern.demo import measure


class Case(NamedTuple):
    name: str
    op: Callable[..., Any]  # Takes `args` and `implementation`.
    args: tuple[Any, ...]
    baseline: Callable[..., Any]  # The best that plain JAX can do for the same job.
    baseline_args: tuple[Any, ...] | None = None  # By default `args`.
    compared: jax.Array | None = None  # The rows of the results that are defined, if not all.
    rival: Callable[..., Any] | None = None  # A second baseline. The faster one counts.


HEADER = ("op", "JAX, µs", "jaxkern, µs", "speed", "ran as", "off the reference")
# Two float8 results that round differently are 6% apart in that value, but few of them do.
MOST_ERROR = 0.02


def normal(seed: int, *shape: int, deviation: float = 1.0) -> jax.Array:
    return (deviation * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def microseconds(f: Callable[..., Any], *args: Any) -> float:
    """On a GPU, the summed time of every kernel of one compiled call, as the median of 7."""
    if jax.default_backend() != "gpu":
        return 1e6 * measure.wall_seconds(f, *args, duration=0.2)
    from jax.experimental.mosaic.gpu.profiler import Cupti

    _, milliseconds = Cupti(finalize=False).measure(f, iterations=7)(*args)
    if milliseconds is None:  # XLA made the whole program a copy, which CUPTI does not count.
        return 0.0
    return 1e3 * statistics.median(milliseconds)


def _results(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, jk.QArray))


def compile_check(op: Callable[..., Any], args: Sequence[Any], compared: Any = None) -> Any:
    """A program of `args` that says how far `op` is off its reference, in the rows `compared`."""

    def error(*args: Any) -> jax.Array:
        got, expected = op(*args), op(*args, implementation="xla")
        if compared is not None:
            got, expected = jax.tree.map(lambda x: x[compared], (got, expected))
        return jnp.stack(list(map(codec.relative_error, _results(got), _results(expected)))).max()

    # Tuning Triton for the reference would take longer than all else.
    return jax.jit(error).lower(*args).compile({"xla_gpu_enable_triton_gemm": False})


def _compile(case: Case) -> list[Any]:
    """The check, and with their arguments the op and the baselines."""
    theirs = case.baseline_args or case.args
    calls = [(case.op, case.args), *((f, theirs) for f in (case.baseline, case.rival) if f)]
    check = compile_check(case.op, case.args, case.compared)
    return [check, *((jax.jit(f).lower(*args).compile(), *args) for f, args in calls)]


def run(cases: Iterable[Case]) -> Iterator[tuple[str, ...]]:
    """Compiles in parallel, and times once the card is idle."""
    with ThreadPoolExecutor(8) as pool:
        compiled = [(case, pool.submit(_compile, case)) for case in cases]
    for case, programs in compiled:
        check, op, *baselines = programs.result()
        if not (error := float(check(*case.args))) < MOST_ERROR:
            raise AssertionError(f"{case.name} is {error:.1%} off its reference")
        ours, theirs = microseconds(*op), min(microseconds(*each) for each in baselines)
        ran = "+".join(sorted({step.implementation for step in jk.explain(case.op, *case.args)}))
        speed = f"{theirs / ours:.2f}x"
        yield case.name, f"{theirs:.1f}", f"{ours:.1f}", speed, ran, f"{error:.0e}"
