"""Runs blocks, through the public ops alone."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.block import Block, Dense, Norm, as_blocks
from jaxkern.ops import rows
from jaxkern.ops.linear import linear
from jaxkern.ops.linear_norm import linear_skip_layer_norm
from jaxkern.ops.multihead import multihead_attention
from jaxkern.ops.norm import layer_norm
from jaxkern.ops.quantize import quantize
from jaxkern.ops.visibility import require_all_dimensions
from jaxkern.qarray import Operand, QArray


def _weight(block: Block, site: Dense) -> Operand:
    return site.weight if isinstance(site.weight, QArray) else site.weight.astype(block.dtype)


def _input_format(block: Block, site: Dense) -> Any:
    return site.input_format or block.dtype


def _enter(block: Block, x: jax.Array, common: dict[str, Any]) -> Operand:
    """The input of a block's first matmul, where no earlier kernel has written it."""
    if not block.post_norm:
        return layer_norm(
            x,
            block.attention_norm.gamma,
            block.attention_norm.beta,
            epsilon=block.epsilon,
            rms=block.rms,
            out_format=_input_format(block, block.qkv),
            **common,
        )
    fmt = block.qkv.input_format
    return x if fmt is None else quantize(x, fmt, **common)


def _layer(
    block: Block,
    following: Block | None,
    x: Operand,
    residual: jax.Array,
    attention: dict[str, Any],
    common: dict[str, Any],
) -> tuple[Operand, jax.Array]:
    """Returns the input of the first matmul of `following`, and the residual stream."""

    def add_and_norm(
        x: Operand, site: Dense, skip: jax.Array, owner: Block, norm: Norm, out: Any
    ) -> Any:
        return linear_skip_layer_norm(
            x,
            _weight(block, site),
            skip,
            norm.gamma,
            norm.beta,
            bias=site.bias,
            epsilon=owner.epsilon,
            rms=owner.rms,
            post_norm=block.post_norm,
            out_format=out,
            fast_accumulation=block.fast_accumulation,
            **common,
        )

    x = multihead_attention(
        x,
        _weight(block, block.qkv),
        block.qkv.bias,
        num_heads=block.num_heads,
        is_causal=block.is_causal,
        out_format=_input_format(block, block.attention_out),
        fast_accumulation=block.fast_accumulation,
        **attention,
        **common,
    )
    norm = block.attention_norm if block.post_norm else block.mlp_norm
    out = _input_format(block, block.mlp_in)
    x, residual = add_and_norm(x, block.attention_out, residual, block, norm, out)
    x = linear(
        x,
        _weight(block, block.mlp_in),
        block.mlp_in.bias,
        activation=block.activation,
        out_format=_input_format(block, block.mlp_out),
        fast_accumulation=block.fast_accumulation,
        **common,
    )
    out = None if following is None else _input_format(following, following.qkv)
    if following is None or block.post_norm:  # A last pre-norm block uses only the residual.
        return add_and_norm(x, block.mlp_out, residual, block, block.mlp_norm, out)
    return add_and_norm(x, block.mlp_out, residual, following, following.attention_norm, out)


def transformer_stack(
    blocks: Sequence[Block],
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    padding_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Applies the blocks in turn. Each one's last kernel writes the next one's 8-bit input.

    Args:
        x: `[batch, length, hidden]`. The result has that shape and the last block's dtype, and
            is zero at padding.
        lengths: `[batch]`: how many leading tokens are real.
        padding_mask: `[batch, length]`, true at real tokens, in any pattern.
        segment_ids: `[batch, length]`. Each run of equal ids is a sequence of its own.
        bias: Added to every block's scores. Its four dimensions broadcast to
            `[batch, heads, length, length]`.
        implementation: Passed on to every op.
    """
    blocks = as_blocks(blocks)
    x = checks.floats("x", x)
    checks.rank("x", x.shape, 2, "[batch, length, hidden]")
    for block in blocks:
        hidden = block.qkv.weight.shape[-1]
        checks.shape("x", x.shape, (*x.shape[:-1], hidden), "the blocks' width is its last axis")
    lengths = rows.row_lengths(lengths, x.shape)
    real = checks.padding_mask(padding_mask, x.shape[:-1])
    if bias is not None:
        scores = (*x.shape[:-2], blocks[0].num_heads, x.shape[-2], x.shape[-2])
        require_all_dimensions("bias", checks.floats("bias", bias), scores)

    attention = {"bias_qk": bias, "segment_ids": segment_ids}
    if real is not None:
        attention["mask"] = real[..., None, None, :]
        x = jnp.where(real[..., None], x, 0)  # A mask cannot hide NaN.
    common = {"lengths": lengths, "implementation": implementation}

    handed: Operand | None = None
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if following and (following.post_norm, following.dtype) != (block.post_norm, block.dtype):
            following = None
        x = x.astype(block.dtype)
        first = _enter(block, x, common) if handed is None else handed
        out, x = _layer(block, following, first, x, attention, common)
        handed = out if following else None

    if real is not None:
        x = jnp.where(real[..., None], x, 0)
    return cast(jax.Array, rows.without_padding(x, lengths))


def transformer_block(
    block: Block,
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    padding_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`transformer_stack` with one block."""
    if not isinstance(block, Block):
        raise TypeError(f"block must be a Block, got {type(block).__name__}")
    return transformer_stack(
        [block],
        x,
        lengths=lengths,
        padding_mask=padding_mask,
        segment_ids=segment_ids,
        bias=bias,
        implementation=implementation,
    )
