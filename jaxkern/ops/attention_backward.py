"""The backward pass of attention on 16-bit floats."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.backward import Backward
from jaxkern.dispatch import Card
from jaxkern.op import Outputs
from jaxkern.ops import rows
from jaxkern.pytree import node
from jaxkern.qarray import QArray
from jaxkern.results import Result, ResultFormat

# These two are in ffi/attention/backward/backward.h.
_MAX_HEAD_DIM = 128
_TERM_ROWS = 64


def has_backward_kernel(op: Any) -> bool:
    """As far as the options of an attention op say. Otherwise its derivatives are XLA's."""
    inputs, head_dim = op.inputs().values(), op.problem().head_dim
    return (
        op.visible.bias is None
        and op.traced_scale is None
        and all(not isinstance(x, QArray) and x.dtype == op.out.dtype for x in inputs)
        and op.out.dtype.itemsize == 2
        and isinstance(head_dim, int)
        and head_dim <= _MAX_HEAD_DIM
        and head_dim % 8 == 0
    )


def _without_poison(operands: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """As in the reference: what is not finite reaches no gradient, and so no other segment."""
    cotangent, logsumexp = operands.pop("cotangent"), operands.pop("logsumexp")
    spoiled = jnp.isnan(logsumexp)
    heads = cotangent.reshape(*logsumexp.shape, head_dim)
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), operands) | {
        "cotangent": jnp.where(spoiled[..., None], 0, heads),
        "logsumexp": jnp.where(spoiled, -jnp.inf, logsumexp),
    }


@node
class AttentionBackward(Backward):
    name = "attention_backward"

    def obstacle(self, card: Card) -> str | None:
        if found := self.forward.obstacle(card):
            return found
        problem = self.forward.problem()
        return None if problem.rows and problem.keys else "there is no query or no key"

    def launch(self, card: Card) -> Outputs:
        op, problem = self.forward, self.forward.problem()
        inputs = op.arranged()
        operands = inputs | self.saved | {"cotangent": self.cotangents["out"]}
        if op.visible.segments is not None:
            operands = _without_poison(operands, problem.head_dim)
        queries = -(-problem.queries // _TERM_ROWS) * _TERM_ROWS
        terms = Result((*problem.batch, problem.heads, queries, 2), ResultFormat(checks.F32))
        results = {f"{name}_gradient": Result(x.shape, op.out) for name, x in inputs.items()}
        written = op.call_kernel(
            self.name,
            operands,
            results | {"terms": terms},
            op.visible,
            problem.batch,
            hopper=card.is_hopper,
        )
        gradients = {name: written[f"{name}_gradient"] for name in inputs}
        if packing := op.visible.packing:  # The kernel writes only the real rows.
            qkv = cast(jax.Array, gradients["qkv"])
            matrix = qkv.reshape(*packing.tokens.shape, math.prod(qkv.shape[-3:]))
            gradients["qkv"] = rows.without_padding(matrix, packing.count)
        return self.rounded(gradients)
