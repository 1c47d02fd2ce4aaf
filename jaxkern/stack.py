"""The public calls that run blocks."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.block import Block
from jaxkern.chains import chain
from jaxkern.eager import jitted_when_eager
from jaxkern.forward import Forward
from jaxkern.layout import Layout
from jaxkern.ops import rows
from jaxkern.ops.visibility import require_all_dimensions
from jaxkern.stacked import as_blocks, require_width


@jitted_when_eager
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

    Without `segment_ids` and `bias`, the real tokens are packed and padding takes no time.

    Args:
        x: `[batch, length, hidden]`. The result has that shape and the last block's dtype, and
            is zero at padding.
        lengths: `[batch]`: how many leading tokens are real.
        padding_mask: `[batch, length]`, true at real tokens, in any pattern.
        segment_ids: `[batch, length]`. Each run of equal ids is a sequence of its own.
        bias: Added to every block's scores. Its four dimensions broadcast to
            `[batch, heads, length, length]`.
        implementation: Passed on to every op.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> jk.transformer_stack([block] * 2, jnp.ones((2, 16, 64)), lengths=jnp.array([16, 5])).shape
    (2, 16, 64)
    """
    blocks = as_blocks(blocks)
    x = checks.floats("x", x)
    checks.rank("x", x.shape, 2, "[batch, length, hidden]")
    require_width(blocks, x)
    lengths = rows.row_lengths(lengths, x.shape)
    real = checks.padding_mask(padding_mask, x.shape[:-1])
    if bias is not None:
        scores = (*x.shape[:-2], blocks[0].num_heads, x.shape[-2], x.shape[-2])
        require_all_dimensions("bias", checks.floats("bias", bias), scores)

    def run(layout: Layout) -> jax.Array:
        forward = Forward(layout, implementation)
        return layout.leave(chain(forward.__call__)(blocks, layout.enter(x)))

    return Layout(x.shape[:-1], real, lengths, segment_ids, bias).run(run, x, implementation)


@jitted_when_eager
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
    """`transformer_stack` with one block, on `[batch, length, hidden]`.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> jk.transformer_block(block, jnp.ones((2, 16, 64))).shape
    (2, 16, 64)
    """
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
