"""Turns codes of any format into floats, in registers. Matmuls and embeddings share it.

A tile is [runs, columns, run]. With runs on the first axis, Triton gives a thread whole runs and
their scales, so nothing passes through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.matmul.fp8 import decode_e4m3
from latentgate_models.ops.cuda.matmul.packing import TILE_K, PackedMatrix, Tensors, placed_parts
from latentgate_models.ops.cuda.rowwise import load_token


@triton.jit
def load_values(
    weight: Tensors, columns: tl.tensor, depths: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile whose runs start at `depths`, and a factor for each place in a run.

    Shifts and conversions from integers are slow. So an integer code is only masked where it lies
    in 16 bits, and read as a subnormal float. Times its factor, it is the code * 2⁻⁶⁴.
    """
    bits: tl.constexpr = LAYOUT.bits // 4 * 4  # in `codes`
    if LAYOUT.floating and bits == 8:
        values = decode_e4m3(_load_fields(weight.codes, columns, depths, LAYOUT, 8, 8, 8))
        factors = 1.0
    elif LAYOUT.floating:
        codes = _load_fields(weight.codes, columns, depths, LAYOUT, 4, 32, 4)
        codes = codes << 28 >> 6 & -0x7E400000  # the sign, and three bits from the 22nd up
        values, factors = codes.to(tl.float32, bitcast=True), 2.0 ** (126 - 64)
    else:
        places = tl.arange(0, LAYOUT.run) * bits % 16
        codes = _load_fields(weight.codes, columns, depths, LAYOUT, bits, 32, 16)
        codes &= ((1 << bits) - 1) << places
        if weight.high is not None:
            rest: tl.constexpr = LAYOUT.bits - 4
            word: tl.constexpr = 32 if LAYOUT.run * rest >= 32 else 8
            high = _load_fields(weight.high, columns, depths, LAYOUT, rest, word, rest)
            codes |= high.to(tl.int32) << (places + 4) & ((1 << rest) - 1) << (places + 4)
        values = codes.to(tl.float32, bitcast=True)
        factors = ((127 + 149 - 64 - places) << 23).to(tl.float32, bitcast=True)
    return values.to(tl.float32), factors


@triton.jit
def load_affine(
    weight: Tensors, columns: tl.tensor, depths: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Scales and offsets, each [runs, columns]. A weight is value * factor * scale - offset."""
    columns, depths = columns[None, :], depths[:, None]
    scales = load_scales(weight.scales, columns, depths, LAYOUT, LAYOUT.block)
    if weight.subscales is not None:
        scales *= load_scales(weight.subscales, columns, depths, LAYOUT, LAYOUT.group)
    if weight.zeros is None:
        offsets = scales * LAYOUT.zero
    else:
        offsets = scales * load_scales(weight.zeros, columns, depths, LAYOUT, LAYOUT.block)
    if weight.mins is not None:
        mins = load_scales(weight.mins, columns, depths, LAYOUT, LAYOUT.block)
        if weight.submins is not None:
            mins *= load_scales(weight.submins, columns, depths, LAYOUT, LAYOUT.min_group)
        offsets += mins
    return scales if LAYOUT.floating and LAYOUT.bits == 8 else scales * 2.0**64, offsets


@triton.jit
def unpack(
    weight: Tensors, columns: tl.tensor, depths: tl.tensor, affine: tl.tuple, LAYOUT: tl.constexpr
) -> tl.tensor:
    """The tile's weights. Past the depth's end they are finite."""
    values, factors = load_values(weight, columns, depths, LAYOUT)
    return tl.fma(values * factors, affine[0][:, :, None], -affine[1][:, :, None])


@triton.jit
def load_steps(
    rows: tl.tensor, steps: tl.tensor, LENGTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`steps` lie in one `TILE` of the rows, and give zeros from their `LENGTH` on."""
    whole: tl.constexpr = LENGTH // TILE * TILE == LENGTH
    return tl.load(rows + steps) if whole else tl.load(rows + steps, steps < LENGTH, 0.0)


@triton.jit
def load_scales(
    data: tl.tensor, columns: tl.tensor, depths: tl.tensor, LAYOUT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Of a tensor that has a value for each `SIZE` of depth."""
    count: tl.constexpr = (LAYOUT.depth + SIZE - 1) // SIZE
    if count > 1:
        columns = columns * count + tl.minimum(depths // SIZE, count - 1)
    return tl.load(data + columns).to(tl.float32)


@triton.jit
def _load_fields(
    data: tl.tensor,
    columns: tl.tensor,
    depths: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    WORD: tl.constexpr,
    WITHIN: tl.constexpr,
) -> tl.tensor:
    """For each field of `BITS`, its word, shifted to hold it in the lowest `WITHIN` bits."""
    each: tl.constexpr = WORD // BITS
    if WORD == 32:
        data = data.to(tl.pointer_type(tl.int32), bitcast=True)
    steps = depths[:, None, None] // LAYOUT.run * (LAYOUT.run // each)
    steps += tl.arange(0, LAYOUT.run // each)
    length: tl.constexpr = LAYOUT.padded // each
    rows = data + columns[None, :, None] * length
    fields = load_steps(rows, steps, length, depths.shape[0] * LAYOUT.run // each)
    for halving in tl.static_range(5):
        if (16 >> halving) < WORD and (16 >> halving) >= BITS:
            fields = tl.interleave(fields, fields >> (16 >> halving) // WITHIN * WITHIN)
    return fields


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
        column, steps = token + tl.arange(0, 1), start + tl.arange(0, TILE)
        if LAYOUT.bits:
            depths = start + tl.arange(0, TILE // LAYOUT.run) * LAYOUT.run
            affine = load_affine(table, column, depths, LAYOUT)
            values = unpack(table, column, depths, affine, LAYOUT).reshape(TILE)
        else:
            values = load_steps(table.codes + token * LAYOUT.depth, steps, LAYOUT.depth, TILE)
        places = steps if order is None else tl.load(order + steps, steps < LAYOUT.depth, 0)
        tl.store(out + row * LAYOUT.depth + places, values, steps < LAYOUT.depth)
