"""The language-model head."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.block import Dense, Norm
from jaxkern.ops.linear import implementation_for, linear
from jaxkern.ops.norm import layer_norm
from jaxkern.pytree import node, static


@node
class Head:
    """From the last hidden state to logits. It is never quantized.

    Attributes:
        weight: `[vocabulary, hidden]`, or None if that is the model's word table.
        transform, activation, norm: What BERT applies first.
        dtype: The dtype to compute in. The logits are float32.
    """

    weight: jax.Array | None = None
    bias: jax.Array | None = None
    transform: Dense | None = None
    norm: Norm | None = None
    activation: str | None = static(default=None)
    dtype: Any = static(default=jnp.bfloat16)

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
            "implementation": implementation_for(self.dtype, implementation),
        }
        if self.transform:
            weight = cast(jax.Array, self.transform.weight).astype(self.dtype)
            x = linear(x, weight, self.transform.bias, activation=self.activation, **common)
        if self.norm:
            x = layer_norm(x, self.norm.gamma, self.norm.beta, epsilon=epsilon, **common)
        weight = (words if self.weight is None else self.weight).astype(self.dtype)
        return cast(jax.Array, linear(x, weight, self.bias, out_format=checks.F32, **common))
