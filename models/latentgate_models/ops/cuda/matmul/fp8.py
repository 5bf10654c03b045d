"""E4M3 codes, on any card: Triton has the type only from Ada on, as it has the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait

HAS_FP8 = bool(cuda_capability_geq(8, 9))
_HAS_FP8 = tl.constexpr(HAS_FP8)
LARGEST = tl.constexpr(448.0)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """uint8 to float16. A code's fields, moved to float16's places, lack only a power of two."""
    if _HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        half = ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.float16, bitcast=True)
        values = half * 256
    return values


@triton.jit
def encode_e4m3(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nearest codes of [rows, width], and each row's scale, which is NaN if any of it is."""
    rows = rows.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(rows), 1), 1e-20) + tl.sum(rows * 0, 1)
    scales = largest * (1 / LARGEST)
    rows = tl.maximum(rows * tl.div_rn(1.0, scales)[:, None], -LARGEST)  # which is never NaN
    if _HAS_FP8:
        codes = rows.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        sizes = tl.minimum(tl.abs(rows), LARGEST)
        # Adding 2²⁰ times a number's leading bit rounds it to three further bits.
        leading = tl.maximum(sizes, 1 / 64).to(tl.int32, bitcast=True) & 0x7F800000
        large = (leading + (20 << 23)).to(tl.float32, bitcast=True)
        half = ((sizes + large - large) * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
        codes = (half >> 7).to(tl.uint8) | tl.where(rows < 0, 0x80, 0).to(tl.uint8)
    return codes, scales


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, depth] in FP8, and [rows] scales. No row has a say in another's."""
    rows, depth = x.shape
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales, tile = x.new_empty(rows, dtype=torch.float32), triton.next_power_of_2(depth)
    options = {"num_warps": min(max(tile // 1024, 1), 32), "launch_pdl": USE_PDL}
    _round_rows[(rows,)](x, codes, scales, x.stride(0), depth, tile, **options)
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit
def _round_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x_row: tl.tensor,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    pdl_wait()
    rounded, scale = encode_e4m3(tl.load(x + row * x_row + steps, steps < DEPTH, 0.0))
    tl.store(codes + row * DEPTH + steps, rounded, steps < DEPTH)
    tl.store(scales + row + tl.arange(0, 1), scale)
