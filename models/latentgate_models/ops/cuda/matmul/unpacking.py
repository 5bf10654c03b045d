"""Turns a tile of any format into floats, in registers. Matmuls and embeddings share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.matmul.fp8 import decode_e4m3
from latentgate_models.ops.cuda.matmul.packing import TILE_K, PackedMatrix, Tensors, placed_parts
from latentgate_models.ops.cuda.rowwise import load_token


@triton.jit
def unpack(
    weight: Tensors, columns: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[columns, TILE] from the depth `start` on. Past the depth's end it is finite."""
    if LAYOUT.bits == 0:
        steps = (start + tl.arange(0, TILE))[None, :]
        places = weight.codes + columns[:, None] * LAYOUT.depth + steps
        values = tl.load(places, steps < LAYOUT.depth, 0.0)
    else:
        codes = load_fields(weight.codes, columns, start, LAYOUT, LAYOUT.bits // 4 * 4, TILE)
        if weight.high is not None:
            codes |= load_fields(weight.high, columns, start, LAYOUT, LAYOUT.bits - 4, TILE) << 4
        values = _values(codes, LAYOUT).reshape(columns.shape[0], TILE // LAYOUT.run, LAYOUT.run)
        if weight.zeros is not None:
            values -= load_runs(weight.zeros, columns, start, LAYOUT, LAYOUT.block, TILE)
        scales = load_runs(weight.scales, columns, start, LAYOUT, LAYOUT.block, TILE)
        if weight.subscales is not None:
            scales *= load_runs(weight.subscales, columns, start, LAYOUT, LAYOUT.group, TILE)
        if weight.mins is None:
            values *= scales
        else:
            mins = load_runs(weight.mins, columns, start, LAYOUT, LAYOUT.block, TILE)
            if weight.submins is not None:
                mins *= load_runs(weight.submins, columns, start, LAYOUT, LAYOUT.min_group, TILE)
            values = tl.fma(values, scales, -mins)
        values = values.reshape(columns.shape[0], TILE)
    return values


@triton.jit
def load_fields(
    data: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[columns, TILE] bytes, each with a field of `BITS`."""
    tile = columns * ((LAYOUT.depth + TILE - 1) // TILE) + start // TILE
    fields = tl.load(data + tile[:, None] * (TILE * BITS // 8) + tl.arange(0, TILE * BITS // 8))
    for halving in tl.static_range(3):
        if (4 >> halving) >= BITS:
            fields = tl.interleave(fields & ((1 << (4 >> halving)) - 1), fields >> (4 >> halving))
    return fields


@triton.jit
def load_runs(
    data: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[columns, runs, 1] of a tensor that has a value for each `SIZE` of depth."""
    count = (LAYOUT.depth + SIZE - 1) // SIZE
    index = tl.minimum((start + tl.arange(0, TILE // LAYOUT.run) * LAYOUT.run) // SIZE, count - 1)
    return tl.load(data + columns[:, None, None] * count + index[None, :, None]).to(tl.float32)


@triton.jit
def _values(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A conversion from integers is slow, so codes are set into the bits of a float."""
    if not LAYOUT.floating:
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)  # 2²³ + code
        values -= 2.0**23 + LAYOUT.zero
    elif LAYOUT.bits == 8:
        values = decode_e4m3(codes)
    else:
        wide = codes.to(tl.uint16)
        half = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 2.0**14
    return values


def embed(tokens: Tensor, sampled: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    out = tokens.new_empty((len(tokens), depth := table.shape[1]), dtype=dtype)
    for part, columns in placed_parts(table):
        _embed_packed[len(tokens), triton.cdiv(depth, TILE_K)](
            tokens, sampled, part.tensors, part.order, out, columns.start, part.layout, TILE_K
        )
    return out


@triton.jit
def _embed_packed(
    tokens: tl.tensor,
    sampled: tl.tensor,
    table: Tensors,
    order: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,  # the part's first token
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    token = load_token(tokens + row, sampled).to(tl.int64) - FIRST
    if (token >= 0) & (token < LAYOUT.width):
        values = unpack(table, token + tl.arange(0, 1), start, LAYOUT, TILE)
        steps = (start + tl.arange(0, TILE))[None, :]
        places = steps if order is None else tl.load(order + steps, steps < LAYOUT.depth, 0)
        tl.store(out + row * LAYOUT.depth + places, values, steps < LAYOUT.depth)
