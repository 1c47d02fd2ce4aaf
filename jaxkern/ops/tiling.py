"""How a matmul cuts up its work: the tiling with the least estimated time.

Times are in µs. The constants are a fit to about 900 random shapes on an H100, and serve every
card.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxkern.dispatch import Card


def row_padding(size: int, dtype: np.dtype) -> int:
    """The elements that a row lacks for the copy engine, which needs a multiple of 16 bytes."""
    return -size % (16 // dtype.itemsize)


class Problem(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    promotes: bool  # Whether float8 sums move to float32 as they go.


class Tiling(NamedTuple):
    """`Tiling` in ffi/linear/linear.h."""

    tile_rows: int
    tile_columns: int
    cluster: int = 1
    hopper: bool = True  # Whether it is for a kernel on wgmma.

    @property
    def is_for_few_rows(self) -> bool:
        return self.tile_rows < 64

    def grid(self, problem: Problem) -> tuple[int, int]:
        """The tiles down and across."""
        return -(-problem.rows // self.tile_rows), -(-problem.columns // self.tile_columns)


class BlockCosts(NamedTuple):
    """Of a kernel with a block for each tile, or for each part of one in a cluster."""

    start: float
    step: float  # For each block that a multiprocessor runs.
    latency: float  # Of a step, however many it runs.
    output: float

    def time(
        self, problem: Problem, tiling: Tiling, steps: float, card: Card, memory: float = 0
    ) -> float:
        blocks = -(-math.prod(tiling.grid(problem)) * tiling.cluster // card.multiprocessors)
        busy = steps * (blocks * self.step + self.latency) + blocks * self.output
        return self.start + (busy**4 + memory**4) ** 0.25


class _Costs(NamedTuple):
    step: float  # For 128 bytes of depth.
    promoted_step: float | None  # The widest tile leaves no registers for that.
    output: float
    norm: float
    most_side_by_side: int = 8


# The tiles of ffi/linear/hopper/launch.cuh.
_HOPPER = {
    (128, 192): _Costs(0.41, None, 3.3, 7.9),
    (128, 128): _Costs(0.29, 0.43, 2.4, 5.7),
    (64, 128): _Costs(0.163, 0.25, 1.46, 3.3),
    (64, 64): _Costs(0.112, 0.165, 0.96, 2.4, most_side_by_side=16),
}
# Those of ffi/linear/portable/linear.cuh, in steps of 128 bytes.
_PORTABLE = {
    Tiling(128, 128, hopper=False): BlockCosts(1.7, 0.55, 0.098, 1.5),
    Tiling(64, 64, hopper=False): BlockCosts(2.3, 0.21, 0.012, 0.41),
}
# Those of ffi/linear/few_rows/: the time of each wave of blocks, and its bytes in a µs.
_FEW_ROWS = {
    Tiling(4, 8, hopper=False): (0.05, 72e3),
    Tiling(8, 16, hopper=False): (0.07, 60e3),
    Tiling(16, 32, hopper=False): (0.45, 67e3),
}

LAUNCH = 1.7
_L2_BYTES = 10.6e6  # In a µs, as is the next.
DRAM_BYTES = 2.9e6
# A cluster lies in one group of multiprocessors. This many of each size fit on 132.
_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15, 9: 9}


def _few_rows_time(problem: Problem, tiling: Tiling, card: Card) -> float:
    wave, rate = _FEW_ROWS[tiling]
    waves = -(-math.prod(tiling.grid(problem)) // card.multiprocessors)
    rows = tiling.tile_columns + (tiling.tile_rows + min(problem.rows, tiling.tile_rows)) / 2
    return LAUNCH + waves * (wave + rows * problem.depth_bytes / rate)


def _hopper_time(problem: Problem, tiling: Tiling, card: Card, *, norm: bool) -> float:
    costs, cluster = _HOPPER[tiling[:2]], tiling.cluster
    step = costs.promoted_step if problem.promotes else costs.step
    if step is None:
        return math.inf
    down, across = tiling.grid(problem)
    x_rows, weight_rows = min(problem.rows, tiling.tile_rows), tiling.tile_columns
    if norm:
        units, output = down, costs.norm + 0.08 * (cluster - 1)
        loaded = weight_rows * cluster + x_rows * (cluster if tiling.tile_rows == 64 else 1)
    else:
        units, output = -(-down // cluster) * across, costs.output
        loaded = weight_rows + x_rows * cluster
    room = max(_CLUSTERS.get(cluster, 7) * card.multiprocessors // 132, 1)
    waves = max(-(-units // room), 1)
    from_l2 = units / waves * loaded * 128 / _L2_BYTES
    loop = -(-problem.depth_bytes // 128) * math.hypot(step, from_l2)
    # From the second wave on, one tile's output stage runs under the next one's main loop.
    later = (waves - 1) * max(loop, (loop + output) / 2)
    return LAUNCH + 0.33 * (cluster > 1) + loop + output + later


def _finite(times: dict[Tiling, float]) -> dict[Tiling, float]:
    return {tiling: time for tiling, time in times.items() if time < math.inf}


def linear_times(problem: Problem, card: Card) -> dict[Tiling, float]:
    """The estimate for each tiling that can run `linear`."""
    if card.is_hopper:
        tilings = [Tiling(*tile, cluster) for tile in _HOPPER for cluster in (1, 2)]
        times = {tiling: _hopper_time(problem, tiling, card, norm=False) for tiling in tilings}
    else:
        steps = -(-problem.depth_bytes // 128)
        times = {tile: costs.time(problem, tile, steps, card) for tile, costs in _PORTABLE.items()}
    for tiling in _FEW_ROWS:
        if tiling.grid(problem)[1] < 2**16:
            times[tiling] = _few_rows_time(problem, tiling, card)
    return _finite(times)


def norm_times(problem: Problem, card: Card) -> dict[Tiling, float]:
    """The estimate for each tiling that can run `linear_skip_layer_norm` as one kernel."""
    times = {}
    for tile, costs in _HOPPER.items() if card.is_hopper else ():
        tiling = Tiling(*tile, cluster=Tiling(*tile).grid(problem)[1])
        # Every Hopper runs clusters of 8, and has at most 8 groups of multiprocessors.
        if tiling.cluster <= min(costs.most_side_by_side, max(8, card.multiprocessors // 8)):
            times[tiling] = _hopper_time(problem, tiling, card, norm=True)
    for tiling in _FEW_ROWS:
        # Each row has a further block, which holds up to 4,608 values. All must run together.
        down, across = tiling.grid(problem)
        blocks = down * (across + tiling.tile_rows)
        if tiling.tile_rows <= 8 and problem.columns <= 4608 and blocks <= 2 * card.multiprocessors:
            times[tiling] = _few_rows_time(problem, tiling, card) + 2.3
    return _finite(times)


def pass_time(values: int) -> float:
    """Of a kernel that follows a matmul. It starts after a gap, and moves about 9 bytes a value."""
    return 3.8 + 9 * values / DRAM_BYTES


def for_linear(problem: Problem, card: Card) -> Tiling:
    times = linear_times(problem, card)
    return min(times, key=times.__getitem__)


def for_norm(problem: Problem, card: Card) -> Tiling | None:
    """None if no kernel holds a row, or if `linear` and then the norm's own kernel are faster."""
    times = norm_times(problem, card)
    apart = min(linear_times(problem, card).values()) + pass_time(problem.rows * problem.columns)
    best = min(times, key=times.__getitem__, default=None)
    return best if best and times[best] <= apart else None
