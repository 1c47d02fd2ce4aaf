"""Which attention kernel runs, and how it cuts up its work. Times are in µs on an H100."""

import math
from typing import NamedTuple

from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.ops import packing, tiling
from jaxkern.ops.visibility import Visibility

_SLAB = 64  # The queries that a kernel multiplies together.
_MAX_KEY_PARTS = 32  # kMaxKeyParts in ffi/attention/attention.h
_PART_STEP = 128  # kPartStep in ffi/attention/run.cuh
_FUSED_TILE = (packing.TILE_ROWS, 192)  # 3 * kProjectedWidth in attention.h


class Problem(NamedTuple):
    batch: Shape
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int

    @property
    def sequences(self) -> int:
        return math.prod(self.batch)

    @property
    def rows(self) -> int:
        return self.sequences * self.queries * self.heads


class Plan(NamedTuple):
    """Attributes of ffi/attention/handler.cc."""

    hopper: bool
    folds_heads: bool  # The heads that share K and V, with one query each, count as one head.
    key_parts: int  # Each has blocks of its own, and a further kernel joins their results.


def hopper_takes(problem: Problem, visible: Visibility, card: Card) -> bool:
    """Its kernel copies whole rows of a bias or a mask, and counts their bytes in 32 bits."""
    has_rows = all(x.shape[-2] == 1 or x.shape[-1] > 1 for x in visible.arrays)
    return card.is_hopper and has_rows and 0 < problem.keys <= 2**28


def finds_masked_end(problem: Problem) -> bool:
    """Whether a kernel that finds each padding mask's last key is worth the tiles that it saves."""
    return problem.keys > 128 and problem.rows * problem.keys >= 2**26


def plan(problem: Problem, visible: Visibility, card: Card) -> Plan:
    sees_all = visible.segments is None and visible.packing is None and not visible.has_window
    folds_heads = (
        problem.queries == 1
        and sees_all
        and visible.query_lengths is None
        and all(x.shape[-3] == 1 for x in visible.arrays)
    )
    queries, heads = problem.queries, problem.heads
    if folds_heads:
        queries, heads = heads // problem.key_heads, problem.key_heads

    slabs = problem.sequences * heads * -(-queries // _SLAB)

    # The portable kernel starts sooner, and its many small blocks suit work of few tiles or rows.
    # In a chain, those of a larger grid would crowd on the multiprocessors that are free early.
    is_brief = 2 * slabs <= card.multiprocessors and problem.keys <= 128 and problem.head_dim <= 64
    is_thin = queries <= 16 and problem.head_dim <= 64
    is_short = max(queries, problem.keys) <= _SLAB
    hopper = hopper_takes(problem, visible, card) and not (is_brief or is_thin or is_short)

    room = card.multiprocessors * (1 if hopper else 4 if problem.head_dim <= 64 else 2)
    splits = sees_all and 0 < slabs < room * (1 if hopper else 2)
    return Plan(hopper, folds_heads, _key_parts(problem, slabs, room) if splits else 1)


def _key_parts(problem: Problem, slabs: int, room: int) -> int:
    """The fastest number of parts, if `room` blocks run together and each takes one slab."""

    def time(parts: int) -> float:
        keys = -(-problem.keys // (parts * _PART_STEP)) * _PART_STEP

        def wave(blocks: int) -> float:
            memory = blocks * keys * 4 * problem.head_dim / tiling.DRAM_BYTES
            return 1 + math.hypot(memory, 0.015 * keys) if blocks else 0

        whole, rest = divmod(slabs * parts, room)
        join = 2.2 + 8 * parts * problem.rows * problem.head_dim / tiling.DRAM_BYTES
        return whole * wave(room) + wave(rest) + (parts > 1) * join

    return min(range(1, min(problem.keys // _PART_STEP, _MAX_KEY_PARTS) + 1), key=time, default=1)


def can_fuse(problem: Problem, projection: tiling.Problem, visible: Visibility) -> bool:
    """Whether one kernel can project and attend."""
    rows, columns = _FUSED_TILE
    return (
        0 < problem.queries <= rows
        and problem.head_dim in (32, 64)
        and projection.columns % columns == 0
        and not projection.promotes
        and all(x.shape[-2] == 1 for x in visible.arrays)
        and (visible.packing is None or problem.sequences == problem.batch[-1])
    )


def fused_cluster(problem: Problem, projection: tiling.Problem, card: Card) -> int | None:
    """The cluster of that kernel, or None if two kernels are faster."""
    rows, columns = _FUSED_TILE
    down = -(-problem.sequences // (rows // problem.queries))
    waves = -(-down * projection.columns // columns // card.multiprocessors)
    cluster = 2 if waves > 1 else 1
    matmul = tiling.linear_times(projection._replace(rows=down * rows), card)
    heads = 64 // problem.head_dim  # In a tile.
    fused = matmul[tiling.Tiling(rows, columns, cluster)] + 2 + waves * (0.2 + 0.8 * heads)

    # By itself, attention is bound by its memory or by its tiles, and starts after a gap.
    tiles = problem.sequences * problem.heads * math.ceil(problem.queries / _SLAB) ** 2
    memory = 8 * problem.rows * problem.head_dim / tiling.DRAM_BYTES
    attention = 4.5 + max(memory, 0.55 * tiles / card.multiprocessors)
    apart = min(tiling.linear_times(projection, card).values()) + attention
    return cluster if fused < apart else None
