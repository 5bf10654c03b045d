"""The matmul for every format, experts included. A row's result does not depend on the others.

The depth is cut into segments by the weight's shape alone. Each is summed from zero, and their sums
are added in order: in one program or, where few rows would leave the GPU idle, in a second kernel.
The weights are the left operand, which Hopper's tensor cores can take from registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from latentgate_models.ops.cuda.matmul.fp8 import round_rows
from latentgate_models.ops.cuda.matmul.packing import TILE_K, Layout, Part, Tensors
from latentgate_models.ops.cuda.matmul.routing import Routing, find_expert
from latentgate_models.ops.cuda.matmul.unpacking import load_affine, load_scales, load_steps, unpack
from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait

PROGRAMS = 256  # that keep a large GPU's memory busy
SHORTEST = 4  # tiles in a segment
# Whether a product and a sum become one instruction may differ from one compilation to the next.
OPTIONS = {"launch_pdl": USE_PDL, "enable_fp_fusion": False}


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# All use one kind of tensor core instruction. Most cards have only 99 KB of shared memory.
_LARGE_STAGES = 3 if cuda_capability_geq(9, 0) and not cuda_capability_geq(12, 0) else 2
SMALL, MEDIUM, LARGE = Tile(16, 64, 4, 4), Tile(64, 64, 4, 3), Tile(128, 128, 8, _LARGE_STAGES)


def matmul(
    x: Tensor,
    part: Part,
    out: Tensor,
    bias: Tensor | None = None,
    add: bool = False,
    routing: Routing | None = None,
) -> None:
    """With `routing`, `out` has a row for each pair, and `x` for each pair or each row."""
    rows, layout, tensors, scales = len(out), part.layout, part.tensors, None
    x = part.ordered(x, routing.chosen if routing else None)
    if part.fp8_rows:
        x, scales = round_rows(x)
        tensors = tensors._replace(codes=tensors.codes.view(x.dtype))
    experts = len(routing.sizes) if routing else 1
    tile, tile_k, segments, splits = _plan(part, rows / experts, bool(routing))
    partial = out.new_empty((splits, *out.shape), dtype=torch.float32) if splits > 1 else None
    row_tiles = routing.tiles(tile.rows) if routing else triton.cdiv(rows, tile.rows)
    grid = row_tiles, triton.cdiv(layout.width, tile.columns)
    _matmul[*grid, splits](
        *(x, tensors, partial, *(routing[1:] if routing else (None, None))),
        *(scales, bias, out, rows, x.stride(0), out.stride(0)),
        ADD=add,
        LAYOUT=layout,
        EXPERTS=experts,
        PAIRS_A_ROW=rows // len(x),
        SEGMENTS=segments // splits,
        SEGMENT=triton.cdiv(layout.depth, segments * tile_k) * tile_k,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=tile_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **OPTIONS,
    )
    if partial is not None:
        ending = scales, bias, out, rows, out.stride(0), add
        _add_segments[rows, triton.cdiv(layout.width, 512)](
            partial, *ending, layout.width, splits, 512, **OPTIONS
        )


def _plan(part: Part, rows: float, routed: bool) -> tuple[Tile, int, int, int]:
    """The tile, its depth, the segments, and the programs that share those."""
    tile = SMALL if rows <= SMALL.rows else MEDIUM if rows <= 2 * MEDIUM.rows else LARGE
    tile_k = TILE_K if part.fp8_rows else 4 * part.layout.run or TILE_K // 2
    segments = 1 if routed else _segments(part.layout)
    return tile, tile_k, segments, 1 if tile is LARGE else segments


def _segments(layout: Layout) -> int:
    tiles, segments = triton.cdiv(layout.depth, TILE_K), 1
    while segments * layout.width < PROGRAMS * SMALL.columns:
        if tiles % (2 * segments) or tiles < 2 * segments * SHORTEST:
            break
        segments *= 2
    return segments


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: Tensors,
    partial: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    x_row: tl.tensor,
    out_row: tl.tensor,
    ADD: tl.constexpr,
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    SEGMENTS: tl.constexpr,  # of each program
    SEGMENT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    stored = tl.minimum(columns, LAYOUT.width - 1).to(tl.int64)
    pdl_wait()
    if members is None:
        targets = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)
        present = targets < rows
    else:
        expert, places = find_expert(sizes, EXPERTS, TILE_M)
        if expert >= EXPERTS:
            return
        present = places < tl.load(sizes + expert)
        targets = tl.load(members + expert * rows + places, present, 0).to(tl.int64)
        stored += expert * LAYOUT.width
    sources, steps = targets // PAIRS_A_ROW, tl.arange(0, TILE_K)[None, :]
    inputs = x + sources[:, None] * x_row + steps
    unpacked: tl.constexpr = LAYOUT.bits > 0 and row_scales is None
    if unpacked:
        runs = tl.arange(0, 4) * LAYOUT.run
        coming = load_affine(weight, stored, tl.program_id(2) * SEGMENT + runs, LAYOUT)
    total = tl.zeros([TILE_N, TILE_M], tl.float32)
    for segment in range(SEGMENTS):
        sums = tl.zeros([TILE_N, TILE_M], tl.float32)
        for tile in range(SEGMENT // TILE_K):
            start = (tl.program_id(2) + segment) * SEGMENT + tile * TILE_K
            right = tl.load(inputs + start, present[:, None] & (start + steps < LAYOUT.depth), 0.0)
            if unpacked:  # Triton fetches no bytes ahead by itself
                affine, coming = coming, load_affine(weight, stored, start + TILE_K + runs, LAYOUT)
                left = unpack(weight, stored, start + runs, affine, LAYOUT).to(right.dtype)
                left, right = _as_fragments(left, right)
            else:
                length: tl.constexpr = LAYOUT.padded if LAYOUT.bits else LAYOUT.depth
                left = load_steps(
                    weight.codes + stored[:, None] * length, start + steps, length, SEGMENT
                )
            if row_scales is None or LAYOUT.block == LAYOUT.depth:
                sums = tl.dot(left, right.T, sums, input_precision="ieee")
            else:
                scale = load_scales(weight.scales, stored[:, None], start, LAYOUT, LAYOUT.block)
                sums = tl.fma(tl.dot(left, right.T), scale, sums)
        if row_scales is not None and LAYOUT.block == LAYOUT.depth:
            sums *= load_scales(weight.scales, stored[:, None], 0, LAYOUT, LAYOUT.block)
        total = total + sums if SEGMENTS > 1 else sums
    if unpacked:
        n = tl.arange(0, TILE_N)
        columns += n // 8 % 2 * (TILE_N // 2) + n // 16 * 8 + n % 8 - n
    columns, targets = columns[:, None], targets[None, :]
    kept = (columns < LAYOUT.width) & present[None, :]
    if partial is None:
        if row_scales is not None:
            total *= tl.load(row_scales + sources, present, 0.0)[None, :]
        _store(total, bias, out + targets * out_row, columns, kept, ADD)
    else:
        tl.store(
            partial + (tl.program_id(2) * rows + targets) * LAYOUT.width + columns, total, kept
        )


@triton.jit
def _as_fragments(weights: tl.tensor, inputs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Renumbers columns and depth, so that each unpacked weight is in the thread from which the
    tensor cores take it: four threads share a column by pairs, and a warp has 8 + 8 columns."""
    columns: tl.constexpr = weights.shape[1]
    pairs: tl.constexpr = weights.shape[2] // 2
    weights = weights.reshape(4, 2, columns // 16, 8, pairs, 2).permute(2, 1, 3, 4, 0, 5)
    ordered = inputs.reshape(inputs.shape[0], 4, pairs, 2).permute(0, 2, 1, 3)
    return weights.reshape(columns, 8 * pairs), ordered.reshape(inputs.shape)


@triton.jit(do_not_specialize=["rows"])
def _add_segments(
    partial: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    out_row: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    pdl_wait()
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(partial + (segment * rows + row) * WIDTH + columns, columns < WIDTH, 0.0)
    if row_scales is not None:
        total *= tl.load(row_scales + row)
    _store(total, bias, out + row * out_row, columns, columns < WIDTH, ADD)


@triton.jit
def _store(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    kept: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + tl.broadcast_to(columns, kept.shape), kept, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(out + columns, kept, 0.0).to(tl.float32)
    tl.store(out + columns, total, kept)
