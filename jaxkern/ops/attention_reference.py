"""Attention in `jnp`. It and its derivatives need memory that is linear in the length."""

import dataclasses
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
    group = query.shape[-2] // key.shape[-2]
    key, value = (jnp.repeat(x, group, axis=-2) for x in (key, value))

    allowed = visible.allowed(places, key.shape[-3])
    poisoned = None
    if allowed is not None and visible.separates_sequences:
        # A weight of 0 does not stop a NaN, forwards or backwards. So each one is taken out of the
        # products, and put back into the results of the queries that can see it.
        query, bad_query = _finite(query)
        key, bad_key = _finite(key)
        value, bad_value = _finite(value)
        bad = bad_query[..., :, None] | (bad_key | bad_value)[..., None, :]
        poisoned = (bad & allowed).any(axis=-1, keepdims=True)

    scores = scale * jnp.einsum(
        "...qhd,...khd->...hqk", query, key, preferred_element_type=jnp.float32
    )
    if visible.bias is not None:
        scores += codec.decode(visible.bias)
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)

    largest = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=-jnp.inf)
    blind = largest == -jnp.inf
    weights = jnp.exp(scores - jnp.where(blind, 0, largest))
    total = jnp.where(blind, 1, weights.sum(axis=-1, keepdims=True))
    out = jnp.einsum(
        "...hqk,...khd->...hqd",
        (weights / total).astype(value.dtype),
        value,
        preferred_element_type=jnp.float32,
    )
    out, logsumexp = jnp.where(blind, 0, out), largest + jnp.log(total)
    if poisoned is not None:
        out, logsumexp = (jnp.where(poisoned, jnp.nan, x) for x in (out, logsumexp))
    return {
        "out": out.swapaxes(-2, -3),
        "logsumexp": jax.lax.stop_gradient(logsumexp)[..., 0].swapaxes(-1, -2),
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
