"""The heads, from the last hidden state to logits. They are never quantized."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.block import Dense, Norm
from jaxkern.models.pooling import Pooling
from jaxkern.ops.linear import implementation_for, linear
from jaxkern.ops.norm import layer_norm
from jaxkern.pytree import node, static


@node
class Head:
    """Gives logits for each token: over the vocabulary, or over labels.

    Attributes:
        weight: `[outputs, hidden]`, or None if that is the model's word table.
        transform, activation, norm: What BERT applies first.
        dtype: The dtype to compute in, or None for that of the blocks. The logits are float32.
        labels: A name for each output, or none for a language model.

    >>> head = jk.models.Head(weight=jnp.zeros((2, 384)), labels=("other", "name"))
    """

    weight: jax.Array | None = None
    bias: jax.Array | None = None
    transform: Dense | None = None
    norm: Norm | None = None
    activation: str | None = static(default=None)
    dtype: Any = static(default=None)
    labels: tuple[str, ...] = static(default=())

    def __call__(
        self,
        x: jax.Array,
        words: Any,
        epsilon: float,
        lengths: jax.Array | None,
        implementation: str | None,
    ) -> jax.Array:
        common: dict[str, Any] = {
            "lengths": lengths,
            "implementation": implementation_for(x.dtype, implementation),
        }
        if self.transform:
            weight = cast(jax.Array, self.transform.weight).astype(x.dtype)
            x = linear(x, weight, self.transform.bias, activation=self.activation, **common)
        if self.norm:
            x = layer_norm(x, self.norm.gamma, self.norm.beta, epsilon=epsilon, **common)
        weight = (words if self.weight is None else self.weight).astype(x.dtype)
        return cast(jax.Array, linear(x, weight, self.bias, out_format=checks.F32, **common))


@node
class SequenceHead:
    """Gives logits for each sequence.

    Attributes:
        pooling: Its stages end in the logits.
        labels: A name for each logit.
        activation: What `score` applies to the logits.
        ignored_id: GPT-2's padding id, which its head passes over whatever the mask says.

    >>> pooling = jk.models.Pooling([jk.models.Projection(jnp.zeros((2, 384)))], "cls")
    >>> head = jk.models.SequenceHead(pooling, labels=("negative", "positive"))
    """

    pooling: Pooling
    labels: tuple[str, ...] = static(default=())
    activation: str | None = static(default=None)
    ignored_id: int | None = static(default=None)

    def __call__(
        self, x: jax.Array, ids: jax.Array, real: jax.Array | None, implementation: str | None
    ) -> jax.Array:
        counted = jnp.ones(ids.shape, bool) if real is None else real
        if self.ignored_id is not None:
            others = counted & (ids != self.ignored_id)
            counted = jnp.where(others.any(axis=-1, keepdims=True), others, counted)
        return self.pooling(x, counted, implementation=implementation)
