"""What both attention ops share: their options, and the kernel's limits and launch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.extension import custom_call
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import attention_plan, attention_reference, rows
from jaxkern.ops.attention_backward import AttentionBackward, has_backward_kernel
from jaxkern.ops.attention_plan import Problem
from jaxkern.ops.quantize import finish_format, tile_format
from jaxkern.ops.tiling import row_padding
from jaxkern.ops.visibility import Visibility
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, assemble
from jaxkern.results import INDICES, Result, ResultFormat

MAX_HEAD_BYTES = 512  # kMaxHeadBytes in ffi/attention/attention.h
# The matmul precisions under which XLA multiplies float32 in TF32 on a GPU.
_TF32 = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def softmax_scale(scale: Any, head_dim: int) -> tuple[float, jax.Array | None]:
    """The fields `scale` and `traced_scale`."""
    if isinstance(scale, jax.core.Tracer):
        checks.shape("scale", jnp.shape(scale), (), "a scalar")
        return 1.0, jnp.asarray(scale, jnp.float32)
    return head_dim**-0.5 if scale is None else checks.number("scale", scale), None


@node
class AttentionOp(Op):
    visible: Visibility
    out: ResultFormat
    scale: float = static()
    traced_scale: jax.Array | None  # A further factor.

    broadcasting = (*Op.broadcasting, "bias", "mask")

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> dict[str, jax.Array]:
        """The reference, on `[..., length, heads, head_dim]` arrays of one float dtype."""
        scale = self.scale if self.traced_scale is None else self.scale * self.traced_scale
        return attention_reference.attend(query, key, value, self.visible, scale)

    def shape_obstacle(self, dtype: Any, query: Shape) -> str | None:
        if query[-1] > (most := MAX_HEAD_BYTES // dtype.itemsize):
            return f"head_dim is {query[-1]}, and in {dtype} the kernel takes up to {most}"
        if math.prod(query[:-1]) > rows.MAX_EXTENT:
            return "there are more than 2**30 queries over all heads"
        return None

    def call_kernel(
        self,
        handler: str,
        operands: Mapping[str, Operand | None],
        results: dict[str, Result],
        visible: Visibility,
        batch: Shape,
        **attributes: Any,
    ) -> Outputs:
        """Adds what every attention handler reads."""

        def whole_batch(x: jax.Array | None) -> jax.Array | None:
            """The kernel sees one batch axis, which an array either spans or broadcasts along."""
            if x is None or math.prod(x.shape[:-3]) == 1:
                return x
            return jnp.broadcast_to(x, batch + x.shape[-3:])

        return custom_call(
            handler,
            {
                **operands,
                "traced_scale": self.traced_scale,
                "score_bias": whole_batch(visible.bias),
                "mask": whole_batch(visible.mask),
                "query_lengths": visible.query_lengths,
                "key_lengths": visible.key_lengths,
                "segments": visible.segments,
                "starts": visible.packing.starts if visible.packing else None,
            },
            results,
            batch[:-1] if visible.packing else batch,
            scale=self.scale,
            window_left=_limit(visible.window_left),
            window_right=_limit(visible.window_right),
            **attributes,
        )

    def finished(self, written: Operand, card: Card) -> Operand:
        packing = self.visible.packing
        return finish_format(written, self.out, packing.count if packing else None, card)


@node
class AttentionOnHeads(AttentionOp):
    """Attention on Q, K and V that are in memory."""

    return_residual: bool = static()

    def inputs(self) -> dict[str, Any]:
        """The fields that hold Q, K and V."""
        raise NotImplementedError

    def arranged(self) -> dict[str, Any]:
        """The same, in the shapes that kernels take."""
        return self.inputs()

    def problem(self) -> Problem:
        raise NotImplementedError

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated | None:
        if implementation == "xla" or not has_backward_kernel(self):
            return None
        saved = dataclasses.replace(self, return_residual=True).bind(implementation)
        tangents = AttentionBackward.tangents_of(self, moving, implementation, saved)
        return {name: saved[name] for name in tangents}, tangents

    def launch_kernel(self, handler: str, operands: Arrays, card: Card) -> Outputs:
        problem = self.problem()
        results, dtype = self.results(), next(iter(operands.values())).dtype
        plan = attention_plan.plan(problem, self.visible, card)
        shape, fmt = results["out"].shape, tile_format(self.out, dtype)
        visible = _without_masked_end(self.visible, problem)
        copies = plan.hopper and dtype != checks.F32  # With the copy engine.
        if copies:
            visible = _with_whole_rows(visible)

        # The kernels move vectors of 8 or rows of 16 bytes, and zeros add nothing to a score.
        head_dim = problem.head_dim
        padding = -head_dim % (16 if copies and fmt.has_codes else 8)
        operands = jax.tree.map(lambda x: rows.pad_last(x, padding), operands)
        padded = (*shape[:-1], shape[-1] // head_dim * (head_dim + padding))
        written = results | {"out": Result(padded, fmt)}
        if copies:
            written["counter"] = Result((1,), INDICES)
        if plan.key_parts > 1:
            each = (*problem.batch, plan.key_parts, problem.queries * problem.heads)
            written["parts"] = Result((*each, head_dim + padding), ResultFormat(checks.F32))
            written["totals"] = Result((*each, 2), ResultFormat(checks.F32))
        outputs = self.call_kernel(
            handler,
            operands,
            written,
            visible,
            problem.batch,
            full_precision=jax.default_matmul_precision.value not in _TF32,
            **plan._asdict(),
        )

        def unpadded(x: jax.Array) -> jax.Array:
            heads = x.reshape(*shape[:-1], shape[-1] // head_dim, head_dim + padding)
            return heads[..., :head_dim].reshape(shape)

        out = outputs["out"]
        if padding and isinstance(out, QArray):
            out = assemble(unpadded(out.qvalue), out.scale, None, out.group_size)
        elif padding:
            out = unpadded(cast(jax.Array, out))
        outputs["out"] = self.finished(out, card)
        return {name: outputs[name] for name in results}


def _without_masked_end(visible: Visibility, problem: Problem) -> Visibility:
    """Turns the end of a padding mask into key lengths, so that the kernel skips those tiles."""
    mask = visible.mask
    if mask is None or mask.shape[-2:] != (1, problem.keys):
        return visible
    if not attention_plan.finds_masked_end(problem):
        return visible
    ends = jnp.where(mask, jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1) + 1, 0)
    lengths = jnp.broadcast_to(ends.max(axis=(-3, -2, -1)), problem.batch)
    if visible.key_lengths is not None:
        lengths = jnp.minimum(lengths, visible.key_lengths)
    return dataclasses.replace(visible, key_lengths=lengths)


def _with_whole_rows(visible: Visibility) -> Visibility:
    """Pads a bias or a mask that depends on the query, for the copy engine."""
    bias, mask = (
        x if x is None or x.shape[-2] == 1 else rows.pad_last(x, row_padding(x.shape[-1], x.dtype))
        for x in (visible.bias, visible.mask)
    )
    return dataclasses.replace(visible, bias=bias, mask=mask)  # type: ignore[arg-type]


def _limit(window: int | None) -> int:
    return rows.MAX_EXTENT if window is None else window
