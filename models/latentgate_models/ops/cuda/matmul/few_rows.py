"""The matmul of a few rows, which is all a matter of reading the weights. cuBLAS has the rest."""

import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait

FEW_ROWS = 2
TILE = 16384  # weights that a program holds in its registers
PER_WARP = 2048  # of them


def few_rows(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool) -> None:
    width, depth = weight.shape
    tile_k = triton.next_power_of_2(depth)
    tile_n = max(TILE // tile_k, 1)
    _few_rows[(triton.cdiv(width, tile_n),)](
        *(
            x,
            weight,
            bias,
            out,
            x.stride(0),
            out.stride(0),
            add,
            len(x),
            width,
            depth,
            tile_n,
            tile_k,
        ),
        num_warps=min(tile_n * tile_k // PER_WARP, 32),
        launch_pdl=USE_PDL,
    )


@triton.jit
def _few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,
    out_row: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    steps, inside = tl.arange(0, TILE_K)[None, :], columns < WIDTH
    places, held = weight + columns[:, None] * DEPTH + steps, inside[:, None] & (steps < DEPTH)
    weights = tl.load(places, held, 0.0, eviction_policy="evict_first")
    pdl_wait()
    for row in tl.static_range(ROWS):
        values, start = tl.load(x + row * x_row + steps, steps < DEPTH, 0.0), 0.0
        if bias is not None:
            start += tl.load(bias + columns, inside).to(tl.float32)
        if ADD:
            start += tl.load(out + row * out_row + columns, inside).to(tl.float32)
        sums = tl.sum(weights.to(tl.float32) * values.to(tl.float32), 1)
        tl.store(out + row * out_row + columns, start + sums, inside)
