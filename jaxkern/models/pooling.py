"""From the hidden states of a sequence to one float32 vector."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxkern import checks, codec
from jaxkern.block import Norm
from jaxkern.ops.activation import ACTIVATIONS
from jaxkern.ops.linear import implementation_for, linear
from jaxkern.ops.norm import layer_norm
from jaxkern.pytree import node, static

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    **ACTIVATIONS,
}


def activate(x: jax.Array, activation: str | None) -> jax.Array:
    checks.one_of("activation", activation, [None, *_ACTIVATIONS])
    return _ACTIVATIONS[activation](x) if activation else x


@node
class Projection:
    """A dense layer, with `weight` as `[out, in]`.

    >>> to_eight = jk.models.Projection(jnp.ones((8, 64)), activation="tanh")
    >>> jk.models.Pooling([to_eight])(jnp.ones((2, 16, 64))).shape
    (2, 8)
    """

    weight: jax.Array
    bias: jax.Array | None = None
    activation: str | None = static(default=None)

    def __call__(self, x: jax.Array, dtype: Any, implementation: str | None) -> jax.Array:
        """Multiplies in `dtype`, and gives float32."""
        options: Any = {"implementation": implementation_for(dtype, implementation)}
        y = linear(
            x.astype(dtype), self.weight.astype(dtype), self.bias, out_format=checks.F32, **options
        )
        return activate(cast(jax.Array, y), self.activation)


@node
class Normalize:
    """Scales each vector of `[..., width]` to unit length.

    >>> jk.models.Normalize()(jnp.array([3.0, 4.0])).round(3)
    Array([0.6, 0.8], dtype=float32)
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(axis=-1, keepdims=True), 1e-24))


def _pool(mode: str, x: jax.Array, counted: jax.Array) -> jax.Array:
    """`counted` is `[..., length, 1]`."""
    places = jnp.arange(1, x.shape[-2] + 1, dtype=jnp.int32)[:, None]
    if mode in ("cls", "lasttoken"):
        place = jnp.argmax(counted if mode == "cls" else counted * places, axis=-2, keepdims=True)
        pooled = jnp.take_along_axis(x, place, axis=-2)[..., 0, :]
    elif mode == "max":
        pooled = jnp.where(counted, x, -jnp.inf).max(axis=-2)
    else:
        weights = (counted * places if mode == "weightedmean" else counted).astype(jnp.float32)
        total = jnp.maximum(weights.sum(axis=-2), 1)
        divisor = jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
        pooled = jnp.where(counted, x * weights, 0).sum(axis=-2) / divisor
    return pooled if mode == "cls" else jnp.where(counted.any(axis=-2), pooled, 0)


@node
class Pooling:
    """As sentence-transformers' modules, whose names the modes have.

    Attributes:
        stages: Applied in turn to the pooled vector. A `Norm` is a LayerNorm.
        modes: Each gives a vector, and these are concatenated.
        include_prompt: Whether `embed` counts the tokens of a prompt.
        width: How many of the result's leading entries are kept, if not all.

    >>> jk.models.Pooling(modes=("cls", "mean"))(jnp.ones((2, 16, 64))).shape
    (2, 128)
    """

    stages: tuple[Projection | Normalize | Norm, ...] = ()
    modes: tuple[str, ...] = static(default=("mean",))
    include_prompt: bool = static(default=True)
    width: int | None = static(default=None)

    def __post_init__(self) -> None:
        modes = (self.modes,) if isinstance(self.modes, str) else tuple(self.modes)
        for mode in modes or (None,):
            checks.one_of("a pooling mode", mode, MODES)
        self.__dict__.update(modes=modes, stages=tuple(self.stages))

    def __call__(
        self,
        hidden: jax.Array,
        padding_mask: jax.Array | None = None,
        *,
        implementation: str | None = None,
    ) -> jax.Array:
        """`[batch, length, hidden]` to float32 `[batch, width]`, over the tokens of the mask."""
        hidden = checks.floats("hidden", hidden)
        x = codec.decode(hidden)
        real = checks.padding_mask(padding_mask, x.shape[:-1])
        counted = (jnp.ones(x.shape[:-1], bool) if real is None else real)[..., None]
        x = jnp.concatenate([_pool(mode, x, counted) for mode in self.modes], axis=-1)
        for stage in self.stages:
            if isinstance(stage, Norm):
                x = cast(
                    jax.Array, layer_norm(x, stage.gamma, stage.beta, implementation=implementation)
                )
            elif isinstance(stage, Projection):
                x = stage(x, hidden.dtype, implementation)
            else:
                x = stage(x)
        return x[..., : self.width]
