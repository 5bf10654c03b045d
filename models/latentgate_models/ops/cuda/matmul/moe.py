"""A mixture of experts as two grouped matmuls."""

import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import ExpertMlps
from latentgate_models.ops.cuda.matmul import tiled
from latentgate_models.ops.cuda.matmul.few_rows import FEW_ROWS, few_rows
from latentgate_models.ops.cuda.matmul.packing import Weight, placed_parts
from latentgate_models.ops.cuda.matmul.routing import Routing, find_expert, sort_by_expert
from latentgate_models.ops.cuda.rowwise import TILE, swiglu


def fused_moe(
    x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor, invariant: bool
) -> None:
    routing = group_pairs(chosen, mlps.up, invariant)
    gate_up = grouped_matmul(x, mlps.up, routing, invariant)
    if mlps.activation:
        gated = mlps.activation(gate_up).contiguous()
    else:
        swiglu(gate_up, gated := gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2))
    results, (rows, width) = grouped_matmul(gated, mlps.down, routing, invariant), out.shape
    grid = rows, triton.cdiv(width, TILE)
    _weighted_sum[grid](results, topk_weights, out, out.stride(0), chosen.shape[1], width, TILE)


def group_pairs(chosen: Tensor, weight: Weight, invariant: bool) -> Routing | Tensor:
    """Those of few rows hardly share an expert, so for packed weights they are not sorted."""
    few = len(chosen) <= FEW_ROWS and not (invariant or isinstance(weight[0], Tensor))
    return chosen.flatten() if few else sort_by_expert(chosen, weight[0].shape[0])


def grouped_matmul(x: Tensor, weight: Weight, routing: Routing | Tensor, invariant: bool) -> Tensor:
    """[pairs, columns]. `x` has a row for each pair, or for each row."""
    chosen = routing if isinstance(routing, Tensor) else routing.chosen
    (matrices, bias), pairs = weight, len(chosen)
    experts, width, depth = matrices.shape
    out = x.new_empty(pairs, width)
    if isinstance(routing, Tensor):
        for part, columns in placed_parts(matrices):
            few_rows(x, part, out[:, columns], chosen=chosen)
    elif isinstance(matrices, Tensor) and not invariant:
        tile_m, tile_n = (16, 64) if pairs <= 16 * experts else (64, 128)
        _grouped_matmul[routing.tiles(tile_m), triton.cdiv(width, tile_n)](
            *(x, matrices, out, routing.members, routing.sizes, pairs, x.stride(0)),
            *(pairs // len(x), experts, width, depth, tile_m, tile_n, 64),
        )
    else:
        for part, columns in placed_parts(matrices):
            tiled.matmul(x, part, out[:, columns], routing=routing)
    return out if bias is None else out.add_(bias[chosen])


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
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """out[pair] = x[pair // PAIRS_A_ROW] weight[expert]ᵀ"""
    expert, places = find_expert(sizes, EXPERTS, TILE_M)
    if expert >= EXPERTS:
        return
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
