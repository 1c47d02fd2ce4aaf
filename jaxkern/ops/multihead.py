"""The projection to Q, K and V, with attention on its result."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.ops import rows
from jaxkern.ops.attention_core import AttentionOp, softmax_scale
from jaxkern.ops.linear import linear
from jaxkern.ops.visibility import require_all_dimensions, visibility
from jaxkern.primitive import Outputs
from jaxkern.pytree import node
from jaxkern.qarray import Operand, QArray, has_one_scale, operand
from jaxkern.results import Result, first_float_dtype, result_format


@node
class PackedAttention(AttentionOp):
    """Attention that reads Q, K and V in place from the projection's result."""

    qkv: jax.Array  # [..., length, 3, heads, head_dim]

    name = "multihead_attention"
    batched = ("qkv", "visible")

    def results(self) -> dict[str, Result]:
        *tokens, _, heads, head_dim = self.qkv.shape
        return {"out": Result((*tokens, heads * head_dim), self.out)}

    def reference(self) -> dict[str, jax.Array]:
        out = self.attend(*jnp.unstack(self.qkv, axis=-3))["out"]
        return {"out": out.reshape(self.results()["out"].shape)}

    def obstacle(self, card: Card) -> str | None:
        query = self.qkv.shape[:-3] + self.qkv.shape[-2:]
        return rows.size_obstacle(**self.results()) or self.shape_obstacle(self.qkv.dtype, query)

    def launch(self, card: Card) -> Outputs:
        return self.launch_kernel({"qkv": self.qkv}, self.qkv.shape[:-4], self.qkv.dtype, card)


def _linear_layout(weight: Operand, hidden: int) -> Operand:
    """`[3 * heads * head_dim, hidden]`, from that or from Paddle's layout."""
    if weight.ndim == 2 and weight.shape[1] == hidden and weight.shape[0] % 3 == 0:
        return weight
    if weight.ndim != 3 or weight.shape[:2] != (hidden, 3):
        raise ValueError(
            f"qkv_weight must be [3 * heads * head_dim, {hidden}] or "
            f"[{hidden}, 3, heads * head_dim], got {weight.shape}"
        )
    if not isinstance(weight, QArray):
        return weight.reshape(hidden, -1).T
    if has_one_scale(weight):
        return QArray(weight.qvalue.reshape(hidden, -1).T, weight.scale.reshape(()))
    # Its groups run across the contracted axis, so no scale can wait until after the product.
    return codec.decode(jax.lax.stop_gradient(weight)).reshape(hidden, -1).T


def multihead_attention(
    x: ArrayLike | QArray,
    qkv_weight: ArrayLike | QArray,
    qkv_bias: ArrayLike | None = None,
    bias_qk: ArrayLike | None = None,
    *,
    num_heads: int,
    scale: float | None = None,
    is_causal: bool = False,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    out_format: Any = None,
    fast_accumulation: bool = False,
    implementation: str | None = None,
) -> Any:
    """Projects `x` to Q, K and V, and returns `softmax(scale * Q K^T + bias_qk) V`.

    Q, K and V are rounded to the dtype of `x`, or to 16 bits if `x` is a QArray.

    Args:
        x: `[..., length, hidden]`. The result is `[..., length, heads * head_dim]`.
        qkv_weight: `[3 * heads * head_dim, hidden]` with Q's rows first, then K's, then V's; or
            Paddle's `[hidden, 3, heads * head_dim]`, which is transposed on each call.
        qkv_bias: `[3, heads * head_dim]`, or flat.
        bias_qk, mask: Have all the dimensions of `[..., heads, length, length]`, and broadcast
            to it.
        lengths: `[...]`. Rows beyond them have no effect, and come out as zeros.
        scale, is_causal, segment_ids: As for `dot_product_attention`.
        out_format, fast_accumulation, implementation: As for `linear`.
    """
    x = operand("x", x, 2, "[batch, length, hidden]")
    *batch, length, hidden = x.shape
    qkv_weight = operand("qkv_weight", qkv_weight, 2, "[3 * heads * head_dim, hidden]")
    weight = _linear_layout(qkv_weight, hidden)
    width = weight.shape[0] // 3
    if width == 0 or width % checks.whole("num_heads", num_heads):
        raise ValueError(f"num_heads must divide qkv_weight's width of {width}, got {num_heads}")
    if qkv_bias is not None:
        qkv_bias = checks.floats("qkv_bias", qkv_bias)
        if qkv_bias.shape != (3 * width,):
            checks.shape("qkv_bias", qkv_bias.shape, (3, width), "or flat")
        qkv_bias = qkv_bias.reshape(-1)

    scores = (*batch, num_heads, length, length)
    require_all_dimensions("bias_qk", bias_qk, scores)
    require_all_dimensions("mask", mask, scores)
    lengths = rows.row_lengths(lengths, x.shape)
    visible = visibility(
        scores,
        bias=bias_qk,
        bias_name="bias_qk",
        mask=mask,
        query_lengths=lengths,
        key_lengths=lengths,
        segment_ids=segment_ids,
        is_causal=is_causal,
    )
    default = first_float_dtype(x, qkv_weight, qkv_bias, visible.bias)
    out = result_format("out_format", out_format, (*batch, length, width), default)

    half = checks.F16 if out.dtype == checks.F16 else checks.BF16
    qkv = linear(
        x,
        weight,
        qkv_bias,
        out_format=half if isinstance(x, QArray) else x.dtype,
        fast_accumulation=fast_accumulation,
        lengths=lengths,
        # A float32 projection is a library matmul, as it is in Paddle's op.
        implementation=None
        if implementation == "cuda" and x.dtype == checks.F32
        else implementation,
    ).reshape(*batch, length, 3, num_heads, width // num_heads)
    op = PackedAttention(visible, out, *softmax_scale(scale, width // num_heads), qkv)
    return op.bind(implementation)["out"]
