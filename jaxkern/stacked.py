"""Sequences of blocks."""

import itertools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.block import Block
from jaxkern.pytree import node, static


@node
class StackedBlocks(Sequence[Block]):
    """A sequence of blocks. Each run of like ones is one block whose leaves have a leading axis.

    The host takes about 1 µs for each argument of a call, and a quantized block has 20 arrays.
    Under `jit`, kernels read a block's slices in place.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> jk.StackedBlocks.of([block] * 3).runs[0].qkv.weight.shape
    (3, 192, 64)
    """

    runs: tuple[Block, ...]
    counts: tuple[int, ...] = static()

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "StackedBlocks":
        def kind(block: Block) -> Any:
            leaves, tree = jax.tree.flatten(block)
            return tree, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]

        runs = [list(run) for _, run in itertools.groupby(blocks, kind)]
        return cls(tuple(map(_stack, runs)), tuple(map(len, runs)))

    def __len__(self) -> int:
        return sum(self.counts)

    @overload
    def __getitem__(self, index: int) -> Block: ...

    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...

    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        places = [(run, i) for run, n in zip(self.runs, self.counts, strict=True) for i in range(n)]
        if isinstance(index, slice):
            return [_one(*place) for place in places[index]]
        return _one(*places[index])

    def __add__(self, other: Sequence[Block]) -> list[Block]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Block]) -> list[Block]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"StackedBlocks({len(self)} blocks)"


@jax.jit
def _stack(blocks: list[Block]) -> Block:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)


def _one(run: Block, index: int) -> Block:
    def part(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray):
            return jax.lax.index_in_dim(leaf, index, keepdims=False)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        return leaf  # A label or the like, which holds for the whole run.

    return jax.tree.map(part, run)


def _one_of_each(blocks: Sequence[Block]) -> Sequence[Block]:
    return blocks.runs if isinstance(blocks, StackedBlocks) else blocks


def as_blocks(blocks: Any) -> Sequence[Block]:
    if not isinstance(blocks, list | tuple | StackedBlocks):
        raise TypeError(f"blocks must be a list or tuple of Block, got {type(blocks).__name__}")
    if not blocks:
        raise ValueError("blocks must hold at least one Block, got none")
    for block in _one_of_each(blocks):
        if not isinstance(block, Block):
            raise TypeError(f"blocks must hold only Block, got {type(block).__name__}")
    return blocks


def require_width(blocks: Sequence[Block], x: jax.Array) -> None:
    for block in _one_of_each(blocks):
        hidden = block.qkv.weight.shape[-1]
        checks.shape("x", x.shape, (*x.shape[:-1], hidden), "the blocks' width is its last axis")
