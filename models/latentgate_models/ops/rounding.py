"""`--quantize`: rounds plain weights to the nearest values of a format, with no calibration."""

from typing import Literal

import torch
from torch import Tensor

from latentgate_models.ops.formats import Quantized, concatenate, stack

Precision = Literal["auto", "none", "bf16", "int8", "int4", "fp8"]
GROUP = 32
SLICE = 512  # columns rounded at once, so that temporaries stay small
TINY = 1e-30  # a scale that can be divided by


def round_weight(weight: Tensor | Quantized, precision: Precision) -> Tensor | Quantized:
    """What is quantized already stays as it is, and so does a depth that is not whole groups."""
    if precision not in _ROUND or isinstance(weight, Quantized) or weight.shape[-1] % GROUP:
        return weight
    if weight.ndim == 3:
        rounded = stack([round_weight(expert, precision) for expert in weight])
    else:
        rounded = concatenate([_ROUND[precision](w.float()) for w in weight.detach().split(SLICE)])
    assert isinstance(rounded, Quantized)
    return rounded


def _int8(weight: Tensor) -> Quantized:
    groups = weight.unflatten(-1, (-1, GROUP))
    scales, subscales = _two_levels(groups.abs().amax(-1) / 127)
    codes = (groups / (scales * subscales)[..., None]).round_().add_(128).to(torch.uint8)
    return Quantized("int8", codes.flatten(-2), weight.shape[-1], scales, 128, subscales)


def _int4(weight: Tensor) -> Quantized:
    groups = weight.unflatten(-1, (-1, GROUP))
    mins, submins = _two_levels(-groups.amin(-1))
    groups = groups + (mins * submins)[..., None]
    scales, subscales = _two_levels(groups.amax(-1) / 15)
    codes = groups.div_((scales * subscales)[..., None]).round_().to(torch.uint8).flatten(-2)
    return Quantized("int4", codes, weight.shape[-1], scales, 0, subscales, mins, submins)


def _fp8(weight: Tensor) -> Quantized:
    scales = weight.abs().amax(-1, keepdim=True).clamp(min=TINY) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized("fp8", codes, weight.shape[-1], scales)


def _two_levels(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A float for each column and an int8 for each group, whose product is no less than `sizes`."""
    unit = sizes.amax(-1, keepdim=True).clamp(min=TINY) / 127
    return unit, (sizes / unit).ceil().clamp(1, 127).to(torch.int8)


_ROUND = {"int8": _int8, "int4": _int4, "fp8": _fp8}
