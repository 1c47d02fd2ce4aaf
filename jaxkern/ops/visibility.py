"""Which keys a query sees and how strongly: the arguments that both attention ops share."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.meshes import leading, resharded
from jaxkern.ops import rows
from jaxkern.ops.packing import Packing
from jaxkern.pytree import node, static

_SCORES = "[batch, heads, query, key]"


def _segments(ids: Any) -> jax.Array:
    """`[..., length, 2]`: where each token's run of equal ids starts and ends."""
    if isinstance(ids, jax.Array) and jax.typeof(ids).sharding.spec[-1] is not None:
        ids = resharded(ids, leading(ids, ids.ndim - 1))
    # Compared in their own library, because NumPy's may have 64 bits.
    return _bounds(ids != ids.__array_namespace__().roll(ids, 1, axis=-1))


@jax.jit
def _bounds(starts: jax.Array) -> jax.Array:
    # The ends are the starts of the reversed ids, so one scan finds both.
    both = jnp.stack([starts, jnp.roll(starts[..., ::-1], 1, axis=-1)], axis=-2)
    places = jnp.where(both, jax.lax.broadcasted_iota(jnp.int32, both.shape, both.ndim - 1), 0)
    first, last = jnp.unstack(jax.lax.cummax(places, axis=both.ndim - 1), axis=-2)
    return jnp.stack([first, starts.shape[-1] - last[..., ::-1]], axis=-1)


@node
class Visibility:
    bias: jax.Array | None  # This and `mask` are at the rank of [..., heads, query, key].
    mask: jax.Array | None
    query_lengths: jax.Array | None
    key_lengths: jax.Array | None
    segments: jax.Array | None  # [..., length, 2]: where each token's segment starts and ends.
    # Query q sees keys q - window_left to q + window_right. None is no limit.
    window_left: int | None = static()
    window_right: int | None = static()
    packing: Packing | None = None  # It comes with its lengths, and with no other array.

    def packed(self, packing: Packing) -> "Visibility":
        lengths = packing.lengths
        return dataclasses.replace(
            self, query_lengths=lengths, key_lengths=lengths, packing=packing
        )

    def unpacked(self, packing: Packing) -> "Visibility":
        """What the tokens see after `packing.unpack`."""
        mask = (packing.places >= 0)[..., None, None, :]
        return Visibility(None, mask, None, None, None, self.window_left, self.window_right)

    @property
    def separates_sequences(self) -> bool:
        """Whether there is padding or another segment, from which not even NaN may come."""
        return any(x is not None for x in (self.query_lengths, self.key_lengths, self.segments))

    @property
    def arrays(self) -> list[jax.Array]:
        """The bias and the mask, as far as they are given."""
        return [x for x in (self.bias, self.mask) if x is not None]

    @property
    def has_window(self) -> bool:
        return (self.window_left, self.window_right) != (None, None)

    def allowed(self, queries: jax.Array, keys: int) -> jax.Array | None:
        """Booleans that broadcast to `[..., heads, query, key]`, or None if all are allowed.

        Args:
            queries: Their places in the sequence.
        """
        terms = [] if self.mask is None else [self.mask]
        ahead = jnp.arange(keys) - queries[:, None]
        if self.window_left is not None:
            terms.append(-ahead <= self.window_left)
        if self.window_right is not None:
            terms.append(ahead <= self.window_right)
        if self.query_lengths is not None:
            terms.append(queries[:, None] < self.query_lengths[..., None, None, None])
        if self.key_lengths is not None:
            terms.append(rows.is_real(self.key_lengths, keys)[..., None, None, :])
        if self.segments is not None:
            start, end = jnp.unstack(self.segments[..., None, None, :, :], axis=-1)
            terms.append((start <= queries[:, None]) & (queries[:, None] < end))
        return functools.reduce(operator.and_, terms) if terms else None


def _over_scores(name: str, value: jax.Array, scores: Shape) -> jax.Array:
    return value.reshape(checks.broadcasts(name, value.shape, scores, _SCORES))


def require_all_dimensions(name: str, value: Any, scores: Shape) -> None:
    """With fewer, a tokenizer's `[batch, length]` mask could pass as `[query, key]`."""
    if value is None:
        return
    shape = checks.array(name, value).shape
    if len(shape) < min(len(scores), 4):
        raise ValueError(
            f"{name} must have the dimensions [batch, heads, query, key], got {shape}; "
            "index one of shape [batch, length] with [:, None, None, :]"
        )
    checks.broadcasts(name, shape, scores, _SCORES)


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {size!r}")
    left, right = (min(checks.whole("local_window_size", n, 0), rows.MAX_EXTENT) for n in sides)
    return left, right


def visibility(
    scores: Shape,
    *,
    bias: Any,
    bias_name: str,
    mask: Any,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    segment_ids: Any,
    is_causal: bool,
    local_window_size: Any = None,
) -> Visibility:
    """Checks the arguments against scores of shape `[..., heads, query, key]`."""
    *batch, _, queries, keys = scores
    if bias is not None:
        bias = _over_scores(bias_name, checks.floats(bias_name, bias), scores)
    if mask is not None:
        mask = _over_scores("mask", checks.array("mask", mask), scores)
        checks.dtype("mask", mask.dtype, [jnp.dtype(bool)])
    segments = None
    if segment_ids is not None:
        if queries != keys:
            raise ValueError(f"segment_ids needs as many keys as queries, got {keys} and {queries}")
        segment_ids = checks.wide_integers("segment_ids", segment_ids)
        checks.shape("segment_ids", segment_ids.shape, (*batch, queries), "[batch, length]")
        segments = _segments(segment_ids)
    left, right = _window(local_window_size)
    right = 0 if checks.flag("is_causal", is_causal) else right
    return Visibility(bias, mask, query_lengths, key_lengths, segments, left, right)
