"""Where a batch's tokens lie while blocks work on them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import dispatch, partitioning
from jaxkern.checks import Shape
from jaxkern.meshes import leading, most_shards, sharded_as
from jaxkern.ops import rows
from jaxkern.ops.packing import Packing, pack_tokens

_FEWEST_PACKED = 512  # With fewer tokens, a matmul's time hardly depends on their number.


# For `explain`, which would otherwise count the ops of both branches.
on_one_device = jax.make_user_context(False)


def _unseen_shards() -> int:
    """Over how many devices `in_shardings` could split a batch. They do not show in a trace."""
    return 1 if on_one_device.value else jax.device_count()


@dataclasses.dataclass(frozen=True)
class Layout:
    """Packed into a matrix for each shard where that is possible and pays, or else in place."""

    tokens: Shape  # [..., length]
    real: jax.Array | None = None
    lengths: jax.Array | None = None
    segment_ids: Any = None
    bias: Any = None
    packing: Packing | None = None

    def run(
        self, f: Callable[["Layout"], jax.Array], x: jax.Array, implementation: str | None
    ) -> jax.Array:
        """`f(self.packed(x))`, with no tokens that move between devices however `x` is sharded."""
        if (
            not self._packs(implementation)
            or most_shards(x)
            or self._matrices(_unseen_shards()) == 1
        ):
            return f(self.packed(x, implementation))
        is_spread = partitioning.is_spread()
        if not isinstance(is_spread, jax.core.Tracer):
            return f(self.packed(x, implementation))
        if not dispatch.local_card():
            return f(self)  # Only kernels skip padding.
        # One matrix is faster, where there turns out to be one device.
        return jax.lax.cond(
            is_spread,
            lambda: f(self._in_matrices(_unseen_shards(), x, implementation)),
            lambda: f(self._in_matrices(1, x, implementation)),
        )

    def packed(self, x: jax.Array, implementation: str | None) -> "Layout":
        """The packed layout for `x`, with whole matrices on each shard. Or else this one."""
        if not self._packs(implementation) or any(
            jax.typeof(x).sharding.spec[len(self.tokens) > 1 :]
        ):
            return self
        return self._in_matrices(most_shards(x) or 1, x, implementation)

    def _packs(self, implementation: str | None) -> bool:
        count = math.prod(self.tokens)
        is_padded = self.real is not None or self.lengths is not None
        is_plain = self.segment_ids is None and self.bias is None and implementation != "xla"
        return is_padded and is_plain and isinstance(count, int) and count >= _FEWEST_PACKED

    def _matrices(self, shards: int) -> int:
        return math.gcd(self.tokens[0], shards) if len(self.tokens) > 1 else 1

    def _in_matrices(self, shards: int, x: jax.Array, implementation: str | None) -> "Layout":
        matrices = self._matrices(shards)
        shape = (*(matrices,) * (matrices > 1), -1, self.tokens[-1])
        real = sharded_as(lambda real: real.reshape(shape), leading(x, 1))(self._all_real())
        packing = pack_tokens(real, implementation=implementation)
        return Layout(self.tokens, lengths=packing.count, packing=packing)

    def _all_real(self) -> jax.Array | None:
        if self.lengths is None:
            return self.real
        leading = rows.is_real(self.lengths, self.tokens[-1])
        return leading if self.real is None else leading & self.real

    @property
    def attention(self) -> dict[str, Any]:
        """The keywords for `multihead_attention`. The other ops take `lengths`."""
        if self.packing:
            return {"packing": self.packing}
        return {
            "bias_qk": self.bias,
            "mask": None if self.real is None else self.real[..., None, None, :],
            "lengths": self.lengths,
            "segment_ids": self.segment_ids,
        }

    def enter(self, x: jax.Array) -> jax.Array:
        """From `[..., length, width]`. Padding becomes zeros, since a mask cannot hide NaN."""
        if not self.packing:
            return _cleared(x, self.real)

        def pack(packing: Packing, x: jax.Array) -> jax.Array:
            return packing.pack(x.reshape(*packing.places.shape, x.shape[-1]))

        return sharded_as(pack, leading(self.packing.places, 1))(self.packing, x)

    def leave(self, x: jax.Array) -> jax.Array:
        """Back to `[..., length, width]`, with zeros at padding."""
        if not self.packing:
            return _cleared(x, self._all_real())

        def unpack(packing: Packing, x: jax.Array) -> jax.Array:
            return packing.unpack(x).reshape(*self.tokens, x.shape[-1])

        return sharded_as(unpack, leading(self.packing.places, 1))(self.packing, x)


def _cleared(x: jax.Array, real: jax.Array | None) -> jax.Array:
    return x if real is None else jnp.where(real[..., None], x, jnp.zeros((), x.dtype))
