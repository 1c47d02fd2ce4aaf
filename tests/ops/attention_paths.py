"""Runs attention on each of its kernels, whichever would be the fastest."""

import jax
import numpy as np
import pytest

from jaxkern import dispatch
from jaxkern.ops import attention_plan
from tests.conftest import runner


def lowered_anew(f):
    """An eager call would reuse the program of another path."""

    def call(*args, implementation, **kwargs):
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

        def traced(arrays):
            args, kwargs = tree.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            return f(*args, **kwargs, implementation=implementation)

        return jax.jit(traced)(arrays)

    return call


def run_on(request, monkeypatch, path):
    """Like the `run` fixture. A call that the path cannot take goes to the portable kernel."""
    if path == "xla":
        return runner(request, "xla")
    if "portable" not in path and dispatch.target_card().capability != (9, 0):
        pytest.skip("needs Hopper")
    usual = attention_plan.plan

    def plan(problem, visible, card):
        hopper = "hopper" in path and attention_plan.hopper_takes(problem, visible, card)
        parts = 3 if "parts" in path else 1
        return usual(problem, visible, card)._replace(hopper=hopper, key_parts=parts)

    monkeypatch.setattr(attention_plan, "plan", plan)
    monkeypatch.setattr(attention_plan, "finds_masked_end", lambda _: "parts" in path)
    cluster = {"fused": 1, "fused-pairs": 2}.get(path)
    monkeypatch.setattr(attention_plan, "fused_cluster", lambda *_: cluster)
    run = runner(request, "cuda")
    return lambda f, *args, **kwargs: run(lowered_anew(f), *args, **kwargs)
