"""Times ops beside their baselines, and checks their results."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.results import Times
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
    variant: str = "jaxkern"  # Cases of one name share a row, and the first one's baselines.


# Two float8 results that round differently are 6% apart in that value, but few of them do.
MOST_ERROR = 0.02


@functools.partial(jax.jit, static_argnums=1)
def _normal(seed: int, shape: tuple[int, ...], deviation: float) -> jax.Array:
    return (deviation * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def normal(seed: int, *shape: int, deviation: float = 1.0) -> jax.Array:
    return _normal(seed, shape, deviation)


def shape_name(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def batch_name(real: np.ndarray) -> str:
    return shape_name(*real.shape) + ("" if real.all() else f", {real.mean():.0%} real")


def compiled(f: Callable[..., Any], *args: Any) -> functools.partial[Any]:
    return functools.partial(jax.jit(f).lower(*args).compile(), *args)


def milliseconds(program: Callable[[], Any]) -> float:
    """The wall time of one step, among a second of queued ones."""
    return 1e3 * measure.wall_seconds(program, duration=1.0)


def microseconds(f: Callable[..., Any], *args: Any) -> float:
    """On a GPU, the summed time of every kernel of one compiled call, as the median of 7."""
    if jax.default_backend() != "gpu":
        return 1e6 * measure.wall_seconds(f, *args, duration=0.2)
    from jax.experimental.mosaic.gpu.profiler import Cupti

    _, times = Cupti(finalize=False).measure(f, iterations=7)(*args)
    if times is None:  # XLA made the whole program a copy, which CUPTI does not count.
        return 1e6 * measure.wall_seconds(f, *args, duration=0.01)
    return 1e3 * statistics.median(times)


def require_close(name: str, error: Any, most: float = MOST_ERROR) -> None:
    if not float(error) < most:  # NaN fails too.
        raise AssertionError(f"{name} is {float(error):.1%} off its reference")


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


def _checked(case: Case) -> tuple[Any, Any]:
    """The op, and its check."""
    ran = {step.implementation for step in jk.explain(case.op, *case.args)}
    if ran != {"cuda"} and jax.default_backend() == "gpu":
        print(f"{case.name} runs on the fallback", flush=True)
    return compiled(case.op, *case.args), compile_check(case.op, case.args, case.compared)


def run(cases: Iterable[Case]) -> Times:
    """Compiles in parallel, and times once the card is idle."""
    ours, theirs = [], {}
    with ThreadPoolExecutor() as pool:
        for case in cases:
            if case.name not in theirs:
                args, baselines = case.baseline_args or case.args, (case.baseline, case.rival)
                theirs[case.name] = [pool.submit(compiled, f, *args) for f in baselines if f]
            ours.append((case, pool.submit(_checked, case)))

    def timed(program: functools.partial[Any]) -> float:
        return microseconds(program.func, *program.args)

    times: Times = {}
    for case, future in ours:
        op, check = future.result()
        require_close(case.name, check(*case.args))
        if case.name not in times:
            times[case.name] = {"JAX": min(timed(each.result()) for each in theirs[case.name])}
        times[case.name][case.variant] = timed(op)
    return times
