"""A mixture of experts as two grouped matmuls. No size depends on the routing, so nothing waits
for it and a graph can hold it.

A pair is a row with one of its chosen experts: pair `row * chosen + rank`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import ExpertMlps
from latentgate_models.ops.cuda.rowwise import TILE, swiglu
from latentgate_models.ops.reference import Weight


def fused_moe(
    x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor
) -> None:
    pairs, count, each = chosen.numel(), mlps.total, chosen.shape[1]
    members = x.new_empty((count, pairs), dtype=torch.int32)  # each expert's pairs come first
    sizes = x.new_empty(count, dtype=torch.int32)
    _sort_by_expert[(count,)](chosen, members, sizes, pairs, TILE)
    tile_m, tile_n = (16, 64) if pairs <= 16 * count else (64, 128)

    def matmul(source: Tensor, packed: Weight, pairs_a_row: int) -> Tensor:
        weight, bias = packed
        result = source.new_empty(pairs, columns := weight.shape[1])
        # Each expert in use may end in a tile that is not full.
        grid = pairs // tile_m + min(count, pairs), triton.cdiv(columns, tile_n)
        _grouped_matmul[grid](
            *(source, weight, result, members, sizes, pairs, source.stride(0), pairs_a_row),
            *(*weight.shape, triton.next_power_of_2(count), tile_m, tile_n, 64),
        )
        return result if bias is None else result.add_(bias[chosen.flatten()])

    gate_up = matmul(x, mlps.up, each)
    if mlps.activation:
        gated = mlps.activation(gate_up).contiguous()
    else:
        swiglu(gate_up, gated := gate_up.new_empty(pairs, gate_up.shape[1] // 2))
    results, (rows, width) = matmul(gated, mlps.down, 1), out.shape
    grid = rows, triton.cdiv(width, TILE)
    _weighted_sum[grid](results, topk_weights, out, out.stride(0), each, width, TILE)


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


@triton.jit(do_not_specialize=["pairs"])
def _grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    pairs: tl.tensor,
    x_row: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ALL_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """out[pair] = x[pair // PAIRS_A_ROW] weight[expert]ᵀ. Tiles are numbered expert by expert."""
    tile, every = tl.program_id(0), tl.arange(0, ALL_EXPERTS)
    tiles = tl.cdiv(tl.load(sizes + every, every < EXPERTS, 0), TILE_M)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * TILE_M + tl.arange(0, TILE_M)
    present = places < tl.load(sizes + expert)
    pair = tl.load(members + expert * pairs + places, present, 0).to(tl.int64)
    columns, steps = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    left = x + (pair // PAIRS_A_ROW * x_row)[:, None] + steps[None, :]
    right = weight + ((expert.to(tl.int64) * WIDTH + columns) * DEPTH)[None, :] + steps[:, None]
    sums = tl.zeros([TILE_M, TILE_N], tl.float32)
    for depth in range(0, DEPTH, TILE_K):
        inside = depth + steps < DEPTH
        a = tl.load(left + depth, present[:, None] & inside[None, :], 0.0)
        b = tl.load(right + depth, inside[:, None] & (columns < WIDTH)[None, :], 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    kept = present[:, None] & (columns < WIDTH)[None, :]
    tl.store(out + pair[:, None] * WIDTH + columns[None, :], sums, kept)


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    out_row: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.load(out + row * out_row + columns, columns < WIDTH, 0.0).to(tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0)
        total += tl.load(topk_weights + pair) * result.to(tl.float32)
    tl.store(out + row * out_row + columns, total, columns < WIDTH)
