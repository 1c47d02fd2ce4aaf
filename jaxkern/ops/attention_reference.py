"""Attention in `jnp`. It and its derivatives need memory that is linear in the length."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import codec
from jaxkern.ops.visibility import Visibility

# A part of the queries has this many scores, or else this many queries.
_PART_SCORES, _FEWEST_QUERIES = 2**24, 256


def _finite(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` with zeros for NaN and infinity, and `[..., heads, length]`, true where it had one."""
    finite = jnp.isfinite(x)
    return jnp.where(finite, x, 0), ~finite.all(axis=-1).swapaxes(-1, -2)


def _at_once(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    visible: Visibility,
    places: jax.Array,
    scale: Any,
) -> dict[str, jax.Array]:
    """For the queries at `places`. The bias and the mask have only their rows."""
    *batch, queries, heads, head_dim = query.shape
    keys, key_heads = key.shape[-3:-1]
    group = heads // key_heads
    # An axis of one head for each key head would keep a CPU from fusing the products.
    groups, h = ((key_heads, group), "hg") if group > 1 else ((heads,), "h")
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    allowed = visible.allowed(places, keys)
    bad = None
    if allowed is not None and visible.separates_sequences:
        # A weight of 0 does not stop a NaN, forwards or backwards. So each one is taken out of the
        # products, and put back into the results of the queries that can see it.
        query, bad_query = _finite(query)
        key, bad_key = _finite(key)
        value, bad_value = _finite(value)
        bad = bad_query[..., :, None] | jnp.repeat(bad_key | bad_value, group, -2)[..., None, :]
        bad &= allowed

    query = query.reshape(*batch, queries, *groups, head_dim)
    scores = einsum(f"...q{h}d,...khd->...{h}qk", query, key)
    scores = scale * scores.reshape(*batch, heads, queries, keys)
    if visible.bias is not None:
        scores += codec.decode(visible.bias)
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)

    # The maximum also finds those queries. XLA can take minutes to compile `bad.any` for a GPU.
    marked = scores if bad is None else jnp.where(bad, jnp.inf, scores)
    largest = jax.lax.stop_gradient(marked).max(axis=-1, keepdims=True, initial=-jnp.inf)
    # For a query that sees no key, these two floors give weights of 0. Any other's total is at
    # least 1. With a `where` in their place, a CPU would take up to three times as long.
    largest = jnp.maximum(largest, jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True)
    weights = (weights / jnp.maximum(total, 0.5)).astype(value.dtype)
    weights = weights.reshape(*batch, *groups, queries, keys)
    out = einsum(f"...{h}qk,...khd->...{h}qd", weights, value)
    out = out.reshape(*batch, heads, queries, head_dim)
    if allowed is not None:  # A weight of 0 would not stop a NaN.
        out = jnp.where(total == 0, 0, out)
    logsumexp = largest + jnp.log(jax.lax.stop_gradient(total))
    if bad is not None:
        out, logsumexp = (jnp.where(largest == jnp.inf, jnp.nan, x) for x in (out, logsumexp))
    return {
        "out": out.swapaxes(-2, -3),
        "logsumexp": logsumexp[..., 0].swapaxes(-1, -2),
    }


def _part_size(query: jax.Array, key: jax.Array) -> int | None:
    """How many queries to take at a time, or None for all."""
    *batch, queries, heads, _ = query.shape
    scores = math.prod(batch) * heads * key.shape[-3]
    if not isinstance(scores * queries, int):  # A symbolic shape.
        return None
    most = max(_PART_SCORES // max(scores, 1), _FEWEST_QUERIES)
    # Two parts would save little, and the gradient computes each part's scores again.
    return None if queries <= 2 * most else -(-queries // -(-queries // most))


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: Visibility, scale: Any
) -> dict[str, jax.Array]:
    """On `[..., length, heads, head_dim]` arrays of one float dtype."""
    places = jnp.arange(query.shape[-3], dtype=jnp.int32)
    if (size := _part_size(query, key)) is None:
        return _at_once(query, key, value, visible, places, scale)

    arrays = {"bias": visible.bias, "mask": visible.mask}
    by_query = {
        n: jnp.moveaxis(x, -2, 0) for n, x in arrays.items() if x is not None and x.shape[-2] > 1
    }
    # The parts' gradients add up in the dtype of what they share.
    wide_key, wide_value, bias = jax.tree.map(codec.decode, (key, value, visible.bias))
    shared = dataclasses.replace(visible, bias=bias)

    @jax.checkpoint
    def one(row: tuple[jax.Array, jax.Array, dict[str, Any]]) -> list[jax.Array]:
        heads, place, own = row
        seen = dataclasses.replace(shared, **jax.tree.map(lambda x: x[..., None, :], own))
        narrow = wide_key.astype(key.dtype), wide_value.astype(value.dtype)
        results = _at_once(heads[..., None, :, :], *narrow, seen, place[None], scale)
        return [results["out"][..., 0, :, :], results["logsumexp"][..., 0, :]]

    rows = jnp.moveaxis(query, -3, 0), places, by_query
    out, logsumexp = jax.lax.map(one, rows, batch_size=size)
    return {"out": jnp.moveaxis(out, 0, -3), "logsumexp": jnp.moveaxis(logsumexp, 0, -2)}
