"""Groups rows by expert. No size depends on the routing, so nothing waits for it and a graph can
hold it.

A pair is a row with one of its chosen experts: pair `row * chosen + rank`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # pairs


class Routing(NamedTuple):
    chosen: Tensor  # [pairs], each one's expert
    members: Tensor  # [experts, pairs]; each expert's pairs come first
    sizes: Tensor  # [experts]

    def tiles(self, tile_m: int) -> int:
        """At most. Each expert in use may end in a tile that is not full."""
        return len(self.chosen) // tile_m + min(len(self.sizes), len(self.chosen))


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    chosen, pairs = chosen.flatten(), chosen.numel()
    members = chosen.new_empty((experts, pairs), dtype=torch.int32)
    sizes = chosen.new_empty(experts, dtype=torch.int32)
    _sort_by_expert[(experts,)](chosen, members, sizes, pairs, TILE)
    return Routing(chosen, members, sizes)


@triton.jit(do_not_specialize=["pairs"])
def _sort_by_expert(
    chosen: tl.tensor, members: tl.tensor, sizes: tl.tensor, pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    expert, size = tl.program_id(0), 0
    for first in range(0, pairs, TILE):
        pair = first + tl.arange(0, TILE)
        ours = (tl.load(chosen + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * pairs + size + tl.cumsum(ours, 0) - 1, pair, ours == 1)
        size += tl.sum(ours, 0)
    tl.store(sizes + expert, size)


@triton.jit
def find_expert(
    sizes: tl.tensor, EXPERTS: tl.constexpr, TILE_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's expert, and its tile's places among that one's members.

    Tiles are numbered expert by expert. Those after the last get a number that is no expert's.
    """
    tile, every = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(sizes + every, every < EXPERTS, 0), TILE_M)
    before = tl.cumsum(tiles, 0) <= tile
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * TILE_M + tl.arange(0, TILE_M)
    return tl.sum(before.to(tl.int32), 0), places
