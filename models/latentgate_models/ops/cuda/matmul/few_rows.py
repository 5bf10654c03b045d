"""The matmul of a few rows, which is all a matter of reading the weights."""

import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.matmul.packing import Layout, Part, Tensors
from latentgate_models.ops.cuda.matmul.unpacking import load_affine, load_steps, load_values
from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait, prefetch

FEW_ROWS = 2
TILE = 16384  # plain weights that a program holds in its registers
PER_WARP = 2048  # of them


def few_rows(
    x: Tensor,
    part: Part,
    out: Tensor,
    bias: Tensor | None = None,
    add: bool = False,
    chosen: Tensor | None = None,
) -> None:
    """With `chosen` experts, `out` has a row for each pair, and `x` for each pair or each row."""
    x, layout = part.ordered(x, chosen), part.layout
    kernel = _few_rows_packed if layout.bits else _few_rows
    tile_n, tile_k, warps = _packed_tile(layout) if layout.bits else _plain_tile(layout)
    programs = len(out) if layout.bits or chosen is not None else 1  # that share a tile's columns
    kernel[(triton.cdiv(layout.width, tile_n) * programs,)](
        *(x, part.tensors, chosen, bias, out, x.stride(0), out.stride(0)),
        *(add, len(out), len(out) // len(x), layout, tile_n, tile_k),
        num_warps=warps,
        launch_pdl=USE_PDL,
    )


def _plain_tile(layout: Layout) -> tuple[int, int, int]:
    """Columns, depth and warps."""
    tile_k = triton.next_power_of_2(layout.depth)
    tile_n = max(TILE // tile_k, 1)
    return tile_n, tile_k, min(tile_n * tile_k // PER_WARP, 32)


def _packed_tile(layout: Layout) -> tuple[int, int, int]:
    """A thread takes one run of each column."""
    warps = min(triton.next_power_of_2(triton.cdiv(layout.depth, 32 * layout.run)), 4)
    return 8, 32 * warps * layout.run, warps


@triton.jit
def _few_rows(
    x: tl.tensor,
    weight: Tensors,
    chosen: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,
    out_row: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    tile, matrix = tl.program_id(0).to(tl.int64), weight.codes
    if chosen is not None:
        pdl_wait()
        tile, pair = tile // ROWS, tile % ROWS
        matrix += tl.load(chosen + pair).to(tl.int64) * (LAYOUT.width * LAYOUT.depth)
        x, out = x + pair // PAIRS_A_ROW * x_row, out + pair * out_row
    columns = tile * TILE_N + tl.arange(0, TILE_N)
    steps, inside = tl.arange(0, TILE_K)[None, :], columns < LAYOUT.width
    places, held = matrix + columns[:, None] * LAYOUT.depth + steps, steps < LAYOUT.depth
    weights = tl.load(places, inside[:, None] & held, 0.0, eviction_policy="evict_first")
    if chosen is None:
        pdl_wait()
    for row in tl.static_range(ROWS if chosen is None else 1):
        values = tl.load(x + row * x_row + steps, held, 0.0)
        start = _start(bias, out + row * out_row, columns, inside, ADD)
        sums = tl.sum(weights.to(tl.float32) * values.to(tl.float32), 1)
        tl.store(out + row * out_row + columns, start + sums, inside)


@triton.jit
def _few_rows_packed(
    x: tl.tensor,
    weight: Tensors,
    chosen: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,
    out_row: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Scales and offsets apply to a run's sum, so a weight costs a mask and a product."""
    row, first = tl.program_id(0) % ROWS, (tl.program_id(0) // ROWS * TILE_N).to(tl.int64)
    columns = first + tl.arange(0, TILE_N)
    stored = tl.minimum(columns, LAYOUT.width - 1) if LAYOUT.width % TILE_N else columns
    if chosen is None:
        size: tl.constexpr = LAYOUT.padded * (LAYOUT.bits // 4) // 2  # bytes of a column
        prefetch(weight.codes + first * size, tl.minimum(LAYOUT.width - first, TILE_N) * size)
    pdl_wait()
    if chosen is not None:
        stored += tl.load(chosen + row) * LAYOUT.width
    x, out = x + row // PAIRS_A_ROW * x_row, out + row * out_row
    inside, runs = columns < LAYOUT.width, tl.arange(0, TILE_K // LAYOUT.run)
    start = _start(bias, out, columns, inside, ADD)
    # In pieces of 16 bytes, so that a thread reads the inputs of its own run.
    pieces = tl.arange(0, LAYOUT.run // 8)[:, None] * 8 + tl.arange(0, 8)
    sums = tl.zeros([runs.shape[0], TILE_N], tl.float32)
    for depth in range(0, LAYOUT.depth, TILE_K):
        depths = depth + runs * LAYOUT.run
        values, factors = load_values(weight, stored, depths, LAYOUT)
        scales, offsets = load_affine(weight, stored, depths, LAYOUT)
        inputs = load_steps(x, depths[:, None, None] + pieces, LAYOUT.depth, TILE_K)
        inputs = inputs.to(tl.float32).reshape(runs.shape[0], 1, LAYOUT.run)
        sums += tl.sum(values * (inputs * factors), 2) * scales - tl.sum(inputs, 2) * offsets
    tl.store(out + columns, start + tl.sum(sums, 0), inside)


@triton.jit
def _start(
    bias: tl.tensor, out: tl.tensor, columns: tl.tensor, inside: tl.tensor, ADD: tl.constexpr
) -> tl.tensor:
    """What the products are added to."""
    start = 0.0
    if bias is not None:
        start += tl.load(bias + columns, inside).to(tl.float32)
    if ADD:
        start += tl.load(out + columns, inside).to(tl.float32)
    return start
