"""Which kernel takes a weight-only matmul: the one with the least estimated time.

Times are in µs. The constants are a fit to about 120 shapes on an H100.
"""

from jaxkern.dispatch import Card
from jaxkern.ops import tiling
from jaxkern.ops.tiling import BlockCosts, Problem, Tiling

STAGE_DEPTH = 128  # Of int4 codes, for one warp. A group that is no multiple of it costs more.
_ALWAYS_EXACT = 16  # Up to this many rows, it is mma.sync, which rounds no weight.
# The shapes of ffi/linear/weight_only/on_mma.cuh, with the warps that split the depth.
_ON_MMA = {
    (8, 32): (8, BlockCosts(1.9, 0.071, 0.015, 0.06)),
    (8, 64): (4, BlockCosts(1.8, 0.116, 0.058, 0)),
    (8, 112): (4, BlockCosts(1.8, 0.2, 0.1, 0)),
    (16, 32): (4, BlockCosts(1.65, 0.095, 0.03, 0.24)),
    (16, 112): (4, BlockCosts(1.7, 0.265, 0.088, 0.74)),
    (32, 128): (2, BlockCosts(3.0, 0.52, 0.077, 0)),
}
_ONLY_FOR_LARGE_INT4_GROUPS = 112  # Columns.
# Those of on_wgmma.cuh.
_ON_WGMMA = {
    (32, 64): BlockCosts(1.6, 0.226, 0.096, 1.0),
    (64, 64): BlockCosts(1.6, 0.283, 0.083, 1.1),
    (128, 64): BlockCosts(1.3, 0.45, 0, 1.8),
    (128, 128): BlockCosts(0, 0.717, 0, 4.0),
    (256, 128): BlockCosts(0, 1.228, 0, 5.65),
}
_CLUSTER_TIME = 0.95


def _reading_time(problem: Problem, bits: int, span: int) -> float:
    return problem.columns * problem.depth_bytes / 2 * (bits / 8 + 8 / span) / tiling.DRAM_BYTES


def times(problem: Problem, bits: int, span: int, card: Card) -> dict[Tiling, float]:
    """The estimate for each tiling that dequantizes in registers.

    Args:
        span: The greatest common divisor of `STAGE_DEPTH` and the size of a group.
    """
    depth, is_wide, found = problem.depth_bytes // 2, bits == 8, {}
    memory = 0.8 * _reading_time(problem, bits, span)  # Some of it is in L2.
    has_small_groups = span * bits < STAGE_DEPTH * 4
    for shape, (warps, costs) in _ON_MMA.items():
        if shape[1] == _ONLY_FOR_LARGE_INT4_GROUPS and (is_wide or has_small_groups):
            continue
        tile, stage = Tiling(*shape, hopper=False), warps * STAGE_DEPTH * 4 // bits
        steps = -(-depth // stage) * stage / STAGE_DEPTH
        steps *= (1 + 0.18 * is_wide) * (1 + 0.4 * has_small_groups)
        found[tile] = costs.time(problem, tile, steps, card, memory)
    if not card.is_hopper or problem.rows <= _ALWAYS_EXACT:
        return found
    for shape, costs in _ON_WGMMA.items():
        for cluster in (1, 2):
            tile = Tiling(*shape, cluster)
            steps = -(-depth // (STAGE_DEPTH * cluster)) * (1 + 0.08 * is_wide)
            steps *= 1 + 0.13 * (span < STAGE_DEPTH)
            time = costs.time(problem, tile, steps, card, memory)
            found[tile] = time + _CLUSTER_TIME * (cluster > 1)
    return found


def plan(problem: Problem, bits: int, span: int, card: Card, saving: float = 0) -> Tiling | None:
    """None if it is faster to multiply by a 16-bit copy, which saves `saving` in a fused op."""
    estimates = times(problem, bits, span, card)
    best = min(estimates, key=estimates.__getitem__)
    writing = problem.columns * problem.depth_bytes / tiling.DRAM_BYTES
    copied = tiling.LAUNCH + _reading_time(problem, bits, span) + writing
    copied += min(tiling.linear_times(problem, card).values())
    return best if problem.rows <= _ALWAYS_EXACT or estimates[best] <= copied - saving else None
