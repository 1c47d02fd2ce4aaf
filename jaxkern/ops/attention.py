"""Attention on separate Q, K and V."""

from typing import Any, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.op import Outputs
from jaxkern.ops import rows
from jaxkern.ops.attention_core import AttentionOnHeads, softmax_scale
from jaxkern.ops.attention_plan import Problem
from jaxkern.ops.quantize import as_floats
from jaxkern.ops.visibility import visibility
from jaxkern.pytree import node
from jaxkern.qarray import Operand, QArray, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype, result_format


@node
class DotProductAttention(AttentionOnHeads):
    query: Operand
    key: Operand
    value: Operand

    name = "dot_product_attention"
    batched = ("query", "key", "value", "visible")

    def inputs(self) -> dict[str, Operand]:
        return {"query": self.query, "key": self.key, "value": self.value}

    @property
    def _dtype(self) -> np.dtype:
        """What the kernel multiplies in. Beside an offset, 16 bits may not resolve a step."""
        if any(isinstance(x, QArray) and x.offset is not None for x in self.inputs().values()):
            return checks.F32
        return first_float_dtype(self.query, self.key, self.value)

    def results(self) -> dict[str, Result]:
        results = {"out": Result(self.query.shape, self.out)}
        if self.return_residual:
            results["logsumexp"] = Result(self.query.shape[:-1], ResultFormat(checks.F32))
        return results

    def reference(self) -> dict[str, jax.Array]:
        inputs: list[Any] = list(self.inputs().values())
        if any(isinstance(x, QArray) for x in inputs):
            inputs = list(map(codec.decode, inputs))
        return self.attend(*inputs)

    def obstacle(self, card: Card) -> str | None:
        found = rows.size_obstacle(**self.inputs(), out=self.results()["out"])
        return found or self.shape_obstacle(self._dtype, self.query.shape)

    def problem(self) -> Problem:
        *batch, queries, heads, head_dim = self.query.shape
        keys, key_heads = self.key.shape[-3:-1]
        return Problem(tuple(batch), queries, keys, heads, key_heads, head_dim)

    def launch(self, card: Card) -> Outputs:
        dtype = self._dtype
        operands = {n: as_floats(x, dtype, card).astype(dtype) for n, x in self.inputs().items()}
        return self.launch_kernel(self.name, operands, card)


def _unbatched(x: Any, rank: int) -> Any:
    shape: Any = getattr(x, "shape", ())
    return x[0] if len(shape) == rank + 1 and shape[0] == 1 else x


@jitted_when_eager
def dot_product_attention(
    query: ArrayLike | QArray,
    key: ArrayLike | QArray,
    value: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | None = None,
    return_residual: bool = False,
    out_format: Any = None,
    implementation: str | None = None,
) -> Any:
    """Returns `softmax(scale * Q K^T + bias) V`, with the arguments of `jax.nn`'s function.

    Unlike there, a query that is padding or sees no key gives zeros.

    Args:
        query: `[..., queries, heads, head_dim]`, a float array or a QArray.
        key, value: `[..., keys, key_heads, head_dim]`, where `key_heads` divides `heads`.
        bias, mask: Broadcast to `[..., heads, queries, keys]`. A key is hidden by a false mask
            or a bias of -inf. Both assume that Q, K and V are finite.
        scale: By default `head_dim ** -0.5`. It may be traced.
        query_seq_lengths, key_value_seq_lengths: `[...]`. Whatever lies beyond them, even NaN,
            has no effect.
        local_window_size: How many keys a query sees to its `(left, right)`, or to both sides.
        segment_ids: `[..., length]`. Each run of equal ids is a sequence of its own.
        return_residual: Also returns the scores' logsumexp, `[..., queries, heads]`.
        out_format: A `Format`, a dtype, or None for the dtype of the first float argument, else
            bfloat16.
        implementation: As for `quantize`.

    >>> query, shared = jnp.ones((2, 16, 8, 32)), jnp.ones((2, 16, 2, 32))
    >>> jk.dot_product_attention(query, shared, shared, is_causal=True).shape
    (2, 16, 8, 32)
    """
    layout = "[batch, length, heads, head_dim]"
    query, key, value = (
        operand(name, x, 3, layout)
        for name, x in (("query", query), ("key", key), ("value", value))
    )
    *batch, queries, heads, head_dim = query.shape
    keys, key_heads = key.shape[-3:-1]
    checks.shape("key", key.shape, (*batch, keys, key_heads, head_dim), "to match the query")
    checks.shape("value", value.shape, key.shape, "that of the key")
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"key must have a divisor of the query's {heads} heads, got {key_heads}")
    dtype = first_float_dtype(query, key, value)
    for name, x in (("key", key), ("value", value)):
        if not isinstance(x, QArray):
            checks.dtype(name, x.dtype, [dtype])

    if not batch:  # As in jax.nn, these may still have a batch of one.
        bias, mask = (_unbatched(x, 3) for x in (bias, mask))
        query_seq_lengths = _unbatched(query_seq_lengths, 0)
        key_value_seq_lengths = _unbatched(key_value_seq_lengths, 0)

    visible = visibility(
        (*batch, heads, queries, keys),
        bias=bias,
        bias_name="bias",
        mask=mask,
        query_lengths=checks.lengths("query_seq_lengths", query_seq_lengths, tuple(batch)),
        key_lengths=checks.lengths("key_value_seq_lengths", key_value_seq_lengths, tuple(batch)),
        segment_ids=segment_ids,
        is_causal=is_causal,
        local_window_size=local_window_size,
    )
    default = first_float_dtype(query, key, value, visible.bias)
    outputs = DotProductAttention(
        visible,
        result_format("out_format", out_format, query.shape, default),
        *softmax_scale(scale, head_dim),
        checks.flag("return_residual", return_residual),
        query,
        key,
        value,
    ).bind(implementation)
    if not return_residual:
        return outputs["out"]
    return outputs["out"], cast(jax.Array, outputs["logsumexp"]).astype(dtype)
