"""Times every op on shapes, dtypes and options drawn from a seed, beside plain JAX."""

import argparse
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

import jaxkern as jk
from benchmarks import draws, harness
from benchmarks.draws import Draw
from jaxkern import table
from jaxkern.demo import measure

# Eager calls come first, because the profiler that times the others slows down every later launch.
MODES = ("eager", "jit", "vmap")
_HELD = 45  # How many cases have their inputs in memory at once.


class Ready(NamedTuple):
    args: Sequence[Any]
    ours: Callable[..., Any]
    baselines: list[Callable[..., Any]]
    jitted: Callable[..., Any]
    is_kernel: bool


class Timing(NamedTuple):
    name: str
    theirs: float
    ours: float
    jitted: float
    is_kernel: bool


def _is_on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _inputs(case: Draw) -> list[Any]:
    def make(key: jax.Array) -> list[Any]:
        return [each.make(jax.random.fold_in(key, i)) for i, each in enumerate(case.inputs)]

    return jax.jit(make)(jax.random.key(0))


def _split_batch(case: Draw, args: list[Any]) -> tuple[list[Any], list[Any]]:
    """The arguments with up to 4 parts of the batch along a new axis, and their `in_axes`."""
    batched = [x for x, each in zip(args, case.inputs, strict=True) if each.is_batched]
    if not batched:  # There is only a key.
        return [jax.random.split(key) for key in args], [0] * len(args)
    batch = batched[0].shape[0]
    axes = [
        jax.tree.map(lambda x, each=each: 0 if each.is_batched and len(x) == batch else None, arg)
        for arg, each in zip(args, case.inputs, strict=True)
    ]

    def split(x: jax.Array, axis: int | None) -> jax.Array:
        return x if axis is None else x.reshape(math.gcd(batch, 4), -1, *x.shape[1:])

    return jax.tree.map(split, args, axes), axes


def prepare(case: Draw, mode: str) -> Ready:
    """Compiles everything that will be timed, and checks the op against its reference."""
    args, op = _inputs(case), case.op
    baselines = case.baselines if _is_on_gpu() else case.baselines[:1]
    is_kernel = all(step.implementation == "cuda" for step in jk.explain(op, *args))
    if mode == "jit" and is_kernel and op is not jk.pack_tokens:  # Its order is its own.
        error = float(harness.compile_check(op, args)(*args))
        if not error < harness.MOST_ERROR:
            print(f"WRONG: {case.name} is {error:.1%} off its reference", flush=True)
    if mode == "vmap":
        args, axes = _split_batch(case, args)
        op, *baselines = (jax.vmap(f, axes) for f in (op, *baselines))
    jitted = jax.jit(op)
    if mode != "eager":
        op, baselines = jitted, list(map(jax.jit, baselines))
    jax.block_until_ready([op(*args), jitted(*args)])
    return Ready(args, op, [f for f in baselines if _runs(f, args)], jitted, is_kernel)


def _runs(baseline: Callable[..., Any], args: Sequence[Any]) -> bool:
    """cuDNN refuses some shapes and biases, and XLA some float16 attention."""
    try:
        jax.block_until_ready(baseline(*args))
    except (NotImplementedError, TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        return False
    return True


def _microseconds(programs: list[Any], args: Sequence[Any], mode: str) -> list[float]:
    if _is_on_gpu() and mode != "eager":
        return [harness.microseconds(f, *args) for f in programs]
    # In turns, so that a busy host slows all alike.
    turns = [[measure.wall_seconds(f, *args, duration=0.004) for f in programs] for _ in range(5)]
    return [1e6 * min(times) for times in zip(*turns, strict=True)]


def timings(cases: Sequence[Draw], mode: str) -> Iterator[Timing]:
    for some in itertools.batched(cases, _HELD):
        with ThreadPoolExecutor() as pool:
            ready = list(pool.map(prepare, some, itertools.repeat(mode)))
        for case, (args, ours, baselines, jitted, is_kernel) in zip(some, ready, strict=True):
            if not baselines:
                print(f"Plain JAX cannot run {case.name}", flush=True)
                continue
            programs = [*baselines, *dict.fromkeys((ours, jitted))]
            times = dict(zip(programs, _microseconds(programs, args, mode), strict=True))
            theirs = min(times[f] for f in baselines)
            yield Timing(case.name, theirs, times[ours], times[jitted], is_kernel)


def report(mode: str, times: list[Timing], shown: int) -> str:
    """The slowest cases come first."""
    times = sorted(times, key=lambda each: each.theirs / each.ours)
    allowed = 1.1 if _is_on_gpu() else 1.2
    slow = sum(each.ours > max(allowed * each.theirs, each.theirs + 2) for each in times)
    kernels = statistics.mean(each.is_kernel for each in times)
    lines = [
        f"{mode}: {len(times)} cases, {kernels:.0%} as kernels; "
        f"median speed {statistics.median(t.theirs / t.ours for t in times):.2f}x; "
        f"{slow} take over {allowed} times as long as JAX, and over 2 µs more"
    ]
    if mode == "eager":
        worst = max(times, key=lambda each: each.ours / each.jitted)
        lines.append(
            f"at most {worst.ours / worst.jitted:.2f} times a jitted call, in {worst.name}"
        )
    rows = [
        (f"{theirs / ours:.2f}x", f"{theirs:.1f}", f"{ours:.1f}", "cuda" if kernel else "xla", name)
        for name, theirs, ours, _, kernel in times[:shown]
    ]
    header = ("speed", "JAX, µs", "jaxkern, µs", "ran as", "case")
    return "\n".join([*lines, table.as_text(header, rows)])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="that of each op's first case")
    parser.add_argument("--cases", type=int, default=10, help="for each op")
    parser.add_argument("--ops", nargs="+", choices=draws.OPS, default=draws.OPS, metavar="OP")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--show", type=int, default=20, help="how many of the slowest cases")
    parser.add_argument(
        "--tokens", type=int, help="a usual batch's; by default 32,768 on a GPU, and else 512"
    )
    options = parser.parse_args(arguments)
    usual = options.tokens or (32768 if _is_on_gpu() else 512)
    if min(options.cases, usual) < 1:
        parser.error("--cases and --tokens must be at least 1")
    seeds = range(options.seed, options.seed + options.cases)
    cases = [draws.draw(op, seed, usual) for seed in seeds for op in options.ops]
    print(f"{jax.devices()[0].device_kind}, with JAX {jax.__version__}\n", flush=True)
    for mode in sorted(set(options.modes), key=MODES.index):
        print(report(mode, list(timings(cases, mode)), options.show), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
