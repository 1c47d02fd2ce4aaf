"""What the tests of attention share: its inputs, its check, and a way onto each of its kernels."""

import jax
import numpy as np
import pytest

from jaxkern import dispatch
from jaxkern.ops import attention_plan
from tests import oracles
from tests.oracles import ROUNDING, assert_rounded, exact, normal, stored
from tests.runners import runner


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


def qkv(batch=2, queries=70, keys=None, heads=3, dim=32, kind="bf16", key_heads=None):
    key_shape = (batch, queries if keys is None else keys, key_heads or heads, dim)
    query = stored(normal("q", batch, queries, heads, dim), kind)
    return query, stored(normal("k", *key_shape), kind), stored(normal("v", *key_shape), kind)


def check(out, query, key, value, roundings=1, dtype=None, **options):
    """Each weight is rounded, so the result may move by that share of sum |weight v|."""
    reach = oracles.attention(query, key, np.abs(exact(value)), **options)
    slack = roundings * ROUNDING[np.dtype(dtype or value.dtype)][0] * reach + 1e-5
    assert_rounded(out, oracles.attention(query, key, value, **options), slack)
