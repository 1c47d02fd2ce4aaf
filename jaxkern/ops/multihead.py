"""The projection to Q, K and V, with attention on its result."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks, codec
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.op import Outputs
from jaxkern.ops import attention_plan, rows, tiling
from jaxkern.ops.attention_core import AttentionOnHeads, AttentionOp, softmax_scale
from jaxkern.ops.attention_plan import Problem
from jaxkern.ops.linear import Linear, implementation_for
from jaxkern.ops.packing import Packing, checked_packing
from jaxkern.ops.quantize import tile_format
from jaxkern.ops.visibility import require_all_dimensions, visibility
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, has_one_scale, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype, result_format


@node
class QkvAttention(AttentionOnHeads):
    """Attention that reads Q, K and V in place from the projection's result."""

    qkv: jax.Array  # [..., length, 3, heads, head_dim]

    name = "multihead_attention"
    batched = ("qkv", "visible")

    def results(self) -> dict[str, Result]:
        *tokens, _, heads, head_dim = self.qkv.shape
        results = {"out": Result((*tokens, heads * head_dim), self.out)}
        if self.return_residual:
            results["logsumexp"] = Result((*tokens, heads), ResultFormat(checks.F32))
        return results

    def reference(self) -> dict[str, jax.Array]:
        if packing := self.visible.packing:
            visible, qkv = self.visible.unpacked(packing), packing.unpack(self.qkv)
            padded = dataclasses.replace(self, visible=visible, qkv=qkv)
            return {name: packing.pack(x) for name, x in padded.reference().items()}
        values = self.attend(*jnp.unstack(self.qkv, axis=-3))
        return values | {"out": values["out"].reshape(self.results()["out"].shape)}

    def obstacle(self, card: Card) -> str | None:
        query = self.qkv.shape[:-3] + self.qkv.shape[-2:]
        return rows.size_obstacle(**self.results()) or self.shape_obstacle(self.qkv.dtype, query)

    def tokens(self) -> Shape:
        """`[..., length]`, as the kernels take their operands."""
        packing = self.visible.packing
        return packing.places.shape if packing else self.qkv.shape[:-3]

    def problem(self) -> Problem:
        (*batch, length), (heads, head_dim) = self.tokens(), self.qkv.shape[-2:]
        return Problem(tuple(batch), length, length, heads, heads, head_dim)

    def inputs(self) -> dict[str, Any]:
        return {"qkv": self.qkv}

    def arranged(self) -> dict[str, Any]:
        return {"qkv": self.qkv.reshape(*self.tokens(), *self.qkv.shape[-3:])}

    def launch(self, card: Card) -> Outputs:
        return self.launch_kernel("qkv_attention", self.arranged(), card)


@node
class MultiheadAttention(AttentionOp):
    x: Operand
    weight: Operand
    qkv_bias: jax.Array | None
    num_heads: int = static()
    fast_accumulation: bool = static()

    name = "multihead_attention"
    batched = ("x", "visible")
    keeps_columns = False  # As in `split`.
    is_fused = True

    def linear(self) -> Linear:
        half = checks.F16 if self.out.dtype == checks.F16 else checks.BF16
        out = ResultFormat(half if isinstance(self.x, QArray) else self.x.dtype)
        packing = self.visible.packing
        lengths = packing.count if packing else self.visible.key_lengths
        return Linear(
            self.x, self.weight, self.qkv_bias, lengths, out, None, self.fast_accumulation
        )

    def attention(self, product: Any = None) -> QkvAttention:
        """Without the product, it holds an abstract one."""
        shape = (*self.x.shape[:-1], 3, self.num_heads, self.weight.shape[0] // 3 // self.num_heads)
        qkv: Any = jax.ShapeDtypeStruct(shape, self.linear().out.dtype)
        qkv = qkv if product is None else product.reshape(shape)
        return QkvAttention(self.visible, self.out, self.scale, self.traced_scale, False, qkv)

    def results(self) -> dict[str, Result]:
        return self.attention().results()

    def split(self, implementation: str | None) -> Outputs:
        # A float32 projection is a library matmul, as it is in Paddle's op.
        product = self.linear().bind(implementation_for(self.x.dtype, implementation))["out"]
        return self.attention(product).bind(implementation)

    def obstacle(self, card: Card) -> str | None:
        return self.linear().obstacle(card) or self.attention().obstacle(card)

    def drawback(self, card: Card) -> str | None:
        return self.linear().drawback(card)

    def launch(self, card: Card) -> Outputs:
        linear, problem = self.linear(), self.attention().problem()
        # For 8-bit operands, the one kernel has Q, K and V in bfloat16.
        fuses = linear.out.dtype in (self.x.dtype, checks.BF16)
        fuses &= card.is_hopper and attention_plan.can_fuse(problem, linear.problem(), self.visible)
        cluster = attention_plan.fused_cluster(problem, linear.problem(), card) if fuses else None
        if cluster:
            linear = linear.prepared(card, tiling.pass_time(problem.rows * problem.head_dim))
        if cluster is None or linear.is_weight_only:
            return self.attention(linear.launch(card)["out"]).launch(card)
        operands = linear.operands() | {"lengths": None}  # Padding has to be written, as zeros.
        if packing := self.visible.packing:
            x = cast(Operand, operands["x"]).reshape(*packing.places.shape, -1)
            operands |= {"x": x, "tokens": packing.tokens, "tiles": packing.tiles}
        written = self.call_kernel(
            "projected_attention",
            operands,
            {"out": Result(self.results()["out"].shape, tile_format(self.out, linear.out.dtype))},
            self.visible,
            problem.batch,
            head_dim=problem.head_dim,
            cluster=cluster,
            fast_accumulation=self.fast_accumulation,
        )["out"]
        return {"out": self.finished(written, card)}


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


@jitted_when_eager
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
    packing: Packing | None = None,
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
        packing: From `pack_tokens`, for an `x` that it has packed. It takes the place of the bias,
            the mask, the lengths and the segments. Rows from its `count` on hold arbitrary values.
        scale, is_causal, segment_ids: As for `dot_product_attention`.
        out_format, fast_accumulation, implementation: As for `linear`.

    >>> jk.multihead_attention(jnp.ones((2, 16, 64)), jnp.ones((3 * 64, 64)), num_heads=2).shape
    (2, 16, 64)
    """
    x = operand("x", x, 2, "[batch, length, hidden]")
    *batch, length, hidden = x.shape
    qkv_weight = operand("qkv_weight", qkv_weight, 2, "[3 * heads * head_dim, hidden]")
    weight = _linear_layout(qkv_weight, hidden)
    width = weight.shape[0] // 3
    num_heads = checks.whole("num_heads", num_heads)
    if width == 0 or width % num_heads:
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
    if packing is not None:
        if visible.arrays or visible.separates_sequences:
            raise ValueError("packing must come without bias_qk, mask, lengths and segment_ids")
        visible = visible.packed(checked_packing(packing, x.shape))
    default = first_float_dtype(x, qkv_weight, qkv_bias, visible.bias)
    out = result_format("out_format", out_format, (*batch, length, width), default)

    op = MultiheadAttention(
        visible,
        out,
        *softmax_scale(scale, width // num_heads),
        x,
        weight,
        qkv_bias,
        num_heads,
        checks.flag("fast_accumulation", fast_accumulation),
    )
    return (op.split if x.dtype == checks.F32 else op.bind)(implementation)["out"]
