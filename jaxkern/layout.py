"""Where a batch's tokens lie while blocks work on them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import dispatch
from jaxkern.checks import Shape
from jaxkern.meshes import is_on_mesh
from jaxkern.ops import rows
from jaxkern.ops.packing import Packing, pack_tokens

_FEWEST_PACKED = 512  # With fewer tokens, a matmul's time hardly depends on their number.


def _may_fall_back_in_shards(implementation: str | None) -> bool:
    """`in_shardings` do not show while tracing. A kernel's inputs are gathered anyway."""
    if implementation is None:
        return not dispatch.local_card() and jax.device_count() > 1
    return implementation == "xla"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Packed into one matrix where that is possible and pays, and otherwise in place."""

    tokens: Shape  # [..., length]
    real: jax.Array | None = None
    lengths: jax.Array | None = None
    segment_ids: Any = None
    bias: Any = None
    packing: Packing | None = None

    def packed(self, x: jax.Array, implementation: str | None) -> "Layout":
        """The packed layout for `x`, or else this one."""
        real = self._all_real()
        count = math.prod(self.tokens)
        if real is None or self.segment_ids is not None or self.bias is not None:
            return self
        if not isinstance(count, int) or count < _FEWEST_PACKED:
            return self
        if any(map(is_on_mesh, (x, real))) or _may_fall_back_in_shards(implementation):
            return self  # Packing would move tokens between devices.
        packing = pack_tokens(real.reshape(-1, self.tokens[-1]), implementation=implementation)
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
        if self.packing:
            return self.packing.pack(x.reshape(*self.packing.places.shape, x.shape[-1]))
        return _cleared(x, self.real)

    def leave(self, x: jax.Array) -> jax.Array:
        """Back to `[..., length, width]`, with zeros at padding."""
        if self.packing:
            return self.packing.unpack(x).reshape(*self.tokens, x.shape[-1])
        return _cleared(x, self._all_real())


def _cleared(x: jax.Array, real: jax.Array | None) -> jax.Array:
    return x if real is None else jnp.where(real[..., None], x, jnp.zeros((), x.dtype))
