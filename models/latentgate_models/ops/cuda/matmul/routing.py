"""Groups rows by expert. No size depends on the routing, so nothing waits for it and a graph can
hold it.

A pair is a row with one of its chosen experts: pair `row * chosen + rank`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait

TILE = 1024  # pairs


class Routing(NamedTuple):
    chosen: Tensor  # [pairs], each one's expert
    members: Tensor  # [experts, pairs]; each expert's pairs come first
    sizes: Tensor  # [experts]

    def tiles(self, tile_m: int) -> int:
        """At most. Each expert in use may end in a tile that is not full."""
        return len(self.chosen) // tile_m + min(len(self.sizes), len(self.chosen))


def topk_softmax(scores: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
    rows, experts = scores.shape
    weights, chosen = (scores.new_empty(rows, count, dtype=t) for t in (torch.float32, torch.int32))
    _topk_softmax[(rows,)](
        scores, weights, chosen, experts, count, normalize, num_warps=1, launch_pdl=USE_PDL
    )
    return weights, chosen


@triton.jit
def _topk_softmax(
    scores: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """A row of NaN, as padding may be, still chooses experts that exist."""
    row, every = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pdl_wait()
    logits = tl.load(scores + row * EXPERTS + every, every < EXPERTS, float("-inf")).to(tl.float32)
    masses = tl.exp(logits - tl.max(logits, 0))
    left = tl.where(every < EXPERTS, masses.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    ranks = tl.full(every.shape, COUNT, tl.int32)
    for rank in tl.static_range(COUNT):
        best = every == tl.min(tl.where(left == tl.max(left, 0), every, EXPERTS), 0)
        left, ranks = tl.where(best, -1, left), tl.where(best, rank, ranks)
    total = tl.sum(tl.where(ranks < COUNT, masses, 0.0) if NORMALIZE else masses, 0)
    tl.store(weights + row * COUNT + ranks, masses / total, ranks < COUNT)
    tl.store(chosen + row * COUNT + ranks, every, ranks < COUNT)


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    chosen, pairs = chosen.flatten(), chosen.numel()
    members = chosen.new_empty((experts, pairs), dtype=torch.int32)
    sizes = chosen.new_empty(experts, dtype=torch.int32)
    _sort_by_expert[(experts,)](chosen, members, sizes, pairs, TILE, launch_pdl=USE_PDL)
    return Routing(chosen, members, sizes)


@triton.jit(do_not_specialize=["pairs"])
def _sort_by_expert(
    chosen: tl.tensor, members: tl.tensor, sizes: tl.tensor, pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    expert, size = tl.program_id(0), 0
    pdl_wait()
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
