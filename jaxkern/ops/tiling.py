"""How the Hopper matmul cuts up its work."""

from typing import NamedTuple

from jaxkern.dispatch import Card


class Tiling(NamedTuple):
    tile_rows: int
    tile_columns: int
    cluster: int  # Two blocks on neighbouring rows share each load of the weight.


# The tiles that ffi/linear/hopper/linear.cuh compiles, and the rate of each relative to the first.
RATES = {(128, 192): 1.0, (128, 128): 0.9, (64, 64): 0.45}


def choose(rows: int, columns: int, promotes: bool, card: Card) -> Tiling:
    """The tile with which the busiest multiprocessor finishes first."""

    def waves(tile: tuple[int, int]) -> int:
        count = -(-rows // tile[0]) * -(-columns // tile[1])
        return -(-count // card.multiprocessors)

    # Promoting float8 sums needs spare registers, which the widest tile does not leave.
    tiles = [tile for tile in RATES if not (promotes and tile[1] > 128)]
    tile = min(tiles, key=lambda tile: waves(tile) * tile[0] * tile[1] / RATES[tile])
    row_tiles = -(-rows // tile[0])
    pairs_up = waves(tile) > 1 and (row_tiles % 2 == 0 or row_tiles > 16)
    return Tiling(*tile, cluster=2 if pairs_up else 1)
