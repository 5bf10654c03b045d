"""Some families' processors are written only for torchvision, whose builds must match
torch's. They call three of its functions, which are thin wrappers over torch, and are these."""

import sys
from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional
from transformers import image_processing_backends as backends

MODES = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic"}
MODULE = "torchvision.transforms.v2"


def transformers_class(name: str) -> Any:
    """Even one that transformers withholds where torchvision is not installed."""
    if not getattr(found := getattr(transformers, name), "is_dummy", False):
        return found
    modes = SimpleNamespace(BILINEAR="bilinear", BICUBIC="bicubic", LANCZOS="lanczos")
    ours = SimpleNamespace(resize=resize, pad=pad, normalize=normalize, InterpolationMode=modes)
    backends.tvF, backends.pil_torch_interpolation_mapping = ours, MODES
    sys.modules[MODULE] = SimpleNamespace(functional=ours)  # type: ignore[assignment]
    try:
        return getattr(import_module(f"transformers.{transformers._class_to_module[name]}"), name)
    finally:
        del sys.modules[MODULE]


def resize(images: Tensor, size: Sequence[int], interpolation: str, antialias: bool) -> Tensor:
    """[images, channels, height, width]"""
    return functional.interpolate(images, list(size), mode=interpolation, antialias=antialias)


def pad(
    images: Tensor, padding: Sequence[int], fill: Any = 0, padding_mode: str = "constant"
) -> Tensor:
    """`fill` is one level, or one for each channel."""
    left, top, right, bottom = map(int, padding)
    levels = torch.tensor(fill, dtype=images.dtype).view(-1, 1, 1)
    return functional.pad(images - levels, (left, right, top, bottom), padding_mode) + levels


def normalize(images: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    mean, std = (torch.as_tensor(x, dtype=images.dtype).view(-1, 1, 1) for x in (mean, std))
    return (images - mean) / std
