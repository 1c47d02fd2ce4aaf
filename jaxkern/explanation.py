"""Which ops of a function run as kernels, and why the others do not."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxkern import dispatch, table
from jaxkern.layout import on_one_device
from jaxkern.primitive import Call


class Step(NamedTuple):
    """One call of an op. `reason` is empty for a kernel.

    >>> (step,) = jk.explain(jk.layer_norm, jnp.ones((4, 64)), jnp.ones(64), platform="cpu")
    >>> step.reason
    'the program runs on cpu, and the kernels need an NVIDIA GPU'
    """

    op: str
    implementation: str
    reason: str


class Explanation(table.Tabular, list[Step]):
    """The steps in program order. As a table, it counts equal steps on one line.

    >>> steps = jk.explain(jk.layer_norm, jnp.ones((4, 64)), jnp.ones(64), platform="cpu")
    >>> [step.op for step in steps]
    ['layer_norm']
    """

    header = ("op", "calls", "implementation", "reason")

    def rows(self) -> table.Rows:
        counts = collections.Counter(self)
        return [(s.op, count, s.implementation, s.reason) for s, count in counts.items()]


def _steps(jaxpr: Any, platform: str) -> Iterator[Step]:
    for equation in jaxpr.eqns:
        call = equation.params.get("call")
        if isinstance(call, Call):
            avals = [operand.aval for operand in equation.invars]
            op = call.op(avals)
            reason = call.why_fallback(op, platform)
            parts = []
            if reason and op.is_fused:
                shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
                parts = list(_steps(jax.make_jaxpr(call.split)(*shapes).jaxpr, platform))
            if any(part.implementation == "cuda" for part in parts):
                yield from parts
            else:
                yield Step(op.name, "xla" if reason else "cuda", reason or "")
        for inner in jaxprs_in_params(equation.params):
            yield from _steps(inner, platform)


def explain(
    f: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any
) -> Explanation:
    """Traces `f(*args, **kwargs)` without running it, and says how each jaxkern op would run.

    An op in a loop counts once. `platform="cuda"` plans for a GPU on a machine without one.

    >>> steps = jk.explain(jk.linear, jnp.ones((4, 64)), jnp.ones((8, 64)), platform="cpu")
    >>> steps[0].op, steps[0].implementation
    ('linear', 'xla')
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return f(*args, **kwargs)

    platform = "cuda" if platform == "gpu" else platform or dispatch.platform_of(leaves)
    with on_one_device(True):
        return Explanation(_steps(jax.make_jaxpr(call)(arrays).jaxpr, platform))
