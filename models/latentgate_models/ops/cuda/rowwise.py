"""Kernels that take a row at a time. Each reads its input once and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait

TILE = 1024  # columns for one program, where a row needs no sum


def embed(tokens: Tensor, sampled: Tensor, table: Tensor) -> Tensor:
    out = table.new_empty(len(tokens), width := table.shape[1])
    _embed[len(tokens), triton.cdiv(width, TILE)](tokens, sampled, table, out, width, TILE)
    return out


@triton.jit
def load_token(place: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """A placeholder, `~i`, stands for `sampled[i]`."""
    token = tl.load(place)
    if token < 0:
        token = tl.maximum(tl.load(sampled + (-1 - token)), 0)  # a row that failed gave -1
    return token


@triton.jit
def _embed(
    tokens: tl.tensor,
    sampled: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = load_token(tokens + row, sampled)
    values = tl.load(table + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    if x.ndim == 2:
        x, out = x.unsqueeze(1), out.unsqueeze(1)
    rows, heads, width = x.shape
    sizes = heads, width, triton.next_power_of_2(heads), triton.next_power_of_2(width)
    strides = *x.stride()[:2], *out.stride()[:2]
    _norm[(rows,)](x, weight, out, eps, *strides, *sizes, num_warps=8, launch_pdl=USE_PDL)


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, ALL_COLUMNS)[None, :]
    inside = (heads < HEADS) & (columns < WIDTH)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    pdl_wait()
    values = tl.load(x + row * x_row + heads * x_head + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(out + row * out_row + heads * out_head + columns, values * scale * gain, inside)


def swiglu(gate_up: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    grid = rows, triton.cdiv(width, TILE)
    _swiglu[grid](gate_up, out, gate_up.stride(0), out.stride(0), width, TILE, launch_pdl=USE_PDL)


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    in_row: tl.tensor,
    out_row: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source, inside = gate_up + row * in_row + columns, columns < WIDTH
    pdl_wait()
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * out_row + columns, gate * tl.sigmoid(gate) * up, inside)


def rotary(x: Tensor, rope_table: Tensor, positions: Tensor) -> None:
    rows, heads, half = *x.shape[:2], x.shape[2] // 2
    sizes = heads, half, triton.next_power_of_2(heads), triton.next_power_of_2(half)
    # The kernel reads the table early, and one that has just these rows may still be being made.
    early = USE_PDL and len(rope_table) != rows
    _rotary[(rows,)](x, rope_table, positions, *x.stride()[:2], *sizes, launch_pdl=early)


@triton.jit
def _rotary(
    x: tl.tensor,
    rope_table: tl.tensor,
    positions: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, ALL_COLUMNS)[None, :]
    angles = rope_table + tl.load(positions + row).to(tl.int64) * (2 * HALF) + columns
    cos, sin = tl.load(angles, columns < HALF, 0.0), tl.load(angles + HALF, columns < HALF, 0.0)
    place, inside = x + row * x_row + heads * x_head + columns, (heads < HEADS) & (columns < HALF)
    pdl_wait()
    first = tl.load(place, inside, 0.0).to(tl.float32)
    second = tl.load(place + HALF, inside, 0.0).to(tl.float32)
    tl.store(place, first * cos - second * sin, inside)
    tl.store(place + HALF, second * cos + first * sin, inside)
