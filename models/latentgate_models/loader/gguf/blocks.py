"""GGML's block types as `Quantized`, with every code and scale as it is stored.

Each function takes [columns, blocks, bytes of a block].
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from latentgate_models.loader.bits import powers_of_two, unpack, unsigned
from latentgate_models.loader.gguf.file import Entry
from latentgate_models.loader.lazy import LazyTensor, say_widened
from latentgate_models.ops.formats import Code, Quantized

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
SLICE = 1 << 20  # weights converted at once, so that temporaries stay in the cache


def lazy_tensor(name: str, entry: Entry) -> LazyTensor:
    if dtype := FLOATS.get(entry.type):
        shape = entry.shape
        return LazyTensor(shape, lambda: entry.blocks().view(dtype).view(shape), dtype, False)
    if (convert := PACKED.get(entry.type)) and len(entry.shape) in (2, 3):
        return LazyTensor(entry.shape, partial(_in_slices, convert, entry))
    return LazyTensor(entry.shape, partial(_widen, name, entry), quantized=len(entry.shape) > 1)


def _in_slices(convert: Callable[[Tensor], Quantized], entry: Entry) -> Quantized:
    blocks, step = entry.blocks().flatten(0, -3), max(SLICE // entry.shape[-1], 1)
    whole: dict[str, Any] = {}
    for start in range(0, len(blocks), step):
        part = convert(blocks[start : start + step])
        for name, tensor in vars(part).items():
            if isinstance(tensor, Tensor):
                if not start:
                    whole[name] = tensor.new_empty(*entry.shape[:-1], tensor.shape[-1])
                whole[name].flatten(0, -2)[start : start + step] = tensor
    return replace(part, **whole)


def _widen(name: str, entry: Entry) -> Tensor:
    try:
        dense = gguf.dequantize(entry.blocks().flatten(-2).numpy(), entry.type)
    except NotImplementedError:
        raise ValueError(f"{name} is {entry.type.name}, which is not supported") from None
    say_widened(f"the weights in {entry.type.name} to float32")
    return torch.from_numpy(dense)


def _flat(by_block: Tensor) -> Tensor:
    return by_block.contiguous().flatten(-2)


def _half(pairs: Tensor) -> Tensor:
    return _flat(pairs).view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    return unpack(_flat(data), bits, run)


def _with_high(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.add_(high, alpha=1 << shift)


def _q4_0(blocks: Tensor) -> Quantized:
    scales, codes = blocks.split([2, 16], -1)
    return Quantized("int4", _fields(codes, 4, 16), 32, _half(scales), 8)


def _q4_1(blocks: Tensor) -> Quantized:
    scales, offsets, codes = blocks.split([2, 2, 16], -1)
    return Quantized("int4", _fields(codes, 4, 16), 32, _half(scales), mins=-_half(offsets))


def _q5_0(blocks: Tensor) -> Quantized:
    scales, high, low = blocks.split([2, 4, 16], -1)
    codes = _with_high(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return Quantized("int5", codes, 32, _half(scales), 16)


def _q5_1(blocks: Tensor) -> Quantized:
    scales, offsets, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _with_high(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return Quantized("int5", codes, 32, _half(scales), mins=-_half(offsets))


def _q8_0(blocks: Tensor) -> Quantized:
    scales, codes = blocks.split([2, 32], -1)
    return Quantized("int8", unsigned(_flat(codes)), 32, _half(scales), 128)


def _q2_k(blocks: Tensor) -> Quantized:
    groups, codes, scales, mins = blocks.split([16, 64, 2, 2], -1)
    return _k_quant("int4", _fields(codes, 2, 32), scales, groups & 15, mins, groups >> 4)


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, low_scales, high_scales, scales = blocks.split([32, 64, 8, 4, 2], -1)
    codes = _with_high(_fields(low, 2, 32), _fields(high, 1, 32), 2)
    subscales = _with_high(_fields(low_scales, 4, 8), _fields(high_scales, 2, 4), 4)
    return Quantized("int4", codes, 256, _half(scales), 4, subscales.view(torch.int8) - 32)


def _q4_k(blocks: Tensor) -> Quantized:
    scales, mins, groups, codes = blocks.split([2, 2, 12, 128], -1)
    subscales, submins = _six_bit_pairs(groups)
    return _k_quant("int4", _fields(codes, 4, 32), scales, subscales, mins, submins)


def _q5_k(blocks: Tensor) -> Quantized:
    scales, mins, groups, high, low = blocks.split([2, 2, 12, 32, 128], -1)
    subscales, submins = _six_bit_pairs(groups)
    codes = _with_high(_fields(low, 4, 32), _fields(high, 1, 32), 4)
    return _k_quant("int5", codes, scales, subscales, mins, submins)


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, subscales, scales = blocks.split([128, 64, 16, 2], -1)
    codes = _with_high(_fields(low, 4, 64), _fields(high, 2, 32), 4)
    return Quantized("int6", codes, 256, _half(scales), 32, _flat(subscales).view(torch.int8))


def _mxfp4(blocks: Tensor) -> Quantized:
    exponents, codes = blocks.split([1, 16], -1)
    return Quantized("fp4", _fields(codes, 4, 16), 32, powers_of_two(_flat(exponents)))


def _six_bit_pairs(packed: Tensor) -> list[Tensor]:
    """Eight scales and eight mins in twelve bytes. The last four of each are in two pieces."""
    scales, mins, low = packed.split(4, -1)
    return [
        torch.cat([first & 63, nibbles | (first >> 6 << 4)], -1)
        for first, nibbles in ((scales, low & 15), (mins, low >> 4))
    ]


def _k_quant(
    code: Code, codes: Tensor, scales: Tensor, subscales: Tensor, mins: Tensor, submins: Tensor
) -> Quantized:
    subscales, submins = (_flat(each).view(torch.int8) for each in (subscales, submins))
    return Quantized(code, codes, 256, _half(scales), 0, subscales, _half(mins), submins)


PACKED: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.MXFP4: _mxfp4,
}
