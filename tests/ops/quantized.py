"""Random weights in the shape of each checkpoint layout."""

import math

import torch

from latentgate_models.ops.formats import Quantized

F16, BF16, F32, I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
FORMATS = {
    "Q4_K": {"code": "int4", "block": 256, "group": 32, "mins": True},
    "Q5_K": {"code": "int5", "block": 256, "group": 32, "mins": True},
    "Q6_K": {"code": "int6", "block": 256, "group": 16, "zeros": 32},
    "Q8_0": {"code": "int8", "block": 32, "zeros": 128},
    "Q5_0": {"code": "int5", "block": 32, "zeros": 16},
    "AWQ": {"code": "int4", "block": 128, "zeros": None},
    "desc_act": {"code": "int4", "block": 128, "zeros": None, "order": True},
    "MXFP4": {"code": "fp4", "block": 32, "dtype": BF16},
    "NVFP4": {"code": "fp4", "block": 1 << 20, "group": 16, "dtype": F32, "sub": F16},
    "FP8": {"code": "fp8", "block": 128, "dtype": F32},
}


def random_weight(name, *shape):
    return _random(shape, **FORMATS[name])


def _random(shape, code, block, group=0, zeros=0, mins=False, order=False, dtype=F16, sub=I8):
    *columns, depth = shape
    levels, blocks = 2 ** int(code[-1]), (*columns, math.ceil(depth / block))
    codes = torch.randint(levels, shape, dtype=torch.uint8)
    codes[(codes & 127 == 127) & (code == "fp8")] = 0  # NaN
    size = levels * (32 if group else 1) * depth**0.5
    parts = {"zeros": torch.randint(levels, blocks) if zeros is None else zeros}
    if group:
        parts["subscales"] = torch.randint(-64, 64, (*columns, depth // group)).to(sub)
    if mins:
        parts["mins"] = (torch.rand(blocks) * levels / size).to(dtype)
        parts["submins"] = torch.randint(64, (*columns, depth // group), dtype=I8)
    if order:
        parts["order"] = torch.rand(*columns[:-1], depth).argsort()
    return Quantized(
        code, codes, min(block, depth), (torch.randn(blocks) / size).to(dtype), **parts
    )
