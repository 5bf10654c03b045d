"""The CPU back end, with the operations of a VAE. An image is [height, width, channels]."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.conv import kernels
from latentgate_models.ops.cpu.conv.transforms import HALF_UNIT, POINTS, TILE
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.cpu.tile import PANEL

ACROSS, DOWN = 8, 8  # tiles of one task, which share each pass over the filters
MARGIN = 16  # numbers after each row of scratch, which spread the rows over the cache's sets


def unit_of(dtype: torch.dtype) -> float:
    """What 1 stands for in an image of this type."""
    return HALF_UNIT if dtype == torch.float16 else 1.0


class Filter(NamedTuple):
    """Both are filled up to whole panels of outputs."""

    taps: Tensor  # [inputs, 3, 3, outputs]
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> "Filter":
        """From [outputs, inputs, 3, 3]."""
        spare = 0, -len(weight) % PANEL
        return cls(pad(weight.permute(1, 2, 3, 0), spare).contiguous(), pad(bias, spare))


class Activation(NamedTuple):
    """silu(x gain + shift), or with `by_length`, the same of each pixel's x over its length."""

    gain: Tensor
    shift: Tensor
    by_length: bool = False


class ConvOps(CpuOps):
    """It keeps no scratch between calls, so threads may share it."""

    def image(self, height: int, width: int, channels: int, dtype: torch.dtype) -> Tensor:
        """On huge pages, which go back to the system with it."""
        return Arena().zeros((height, width, channels), dtype)

    def group_moments(self, x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each channel's group."""
        sums = torch.zeros(len(x), 2, x.shape[2])
        self._launch(kernels.moments, len(x), x, sums)
        first, second = (sums.double().sum(0) / x[..., 0].numel()).view(2, groups, -1)
        means = x[0, 0].double().view(groups, -1) * unit_of(x.dtype) + first
        mean = means.mean(1, keepdim=True)
        variance = (second - first**2 + (means - mean) ** 2).mean(1, keepdim=True).clamp(min=0)
        return mean.expand_as(means).flatten().float(), variance.expand_as(means).flatten().float()

    def convolve(
        self,
        x: Tensor,
        activation: Activation | None,
        weight: Filter,
        out: Tensor,
        add: bool = False,
    ) -> None:
        """out = conv(activation(x)), or with `add`, out += that, with a padding of zeros.

        For an `out` of twice the height and width, each pixel of `x` is repeated. The filters are
        transformed at each call: kept, they would take four times the weights' memory.
        """
        (inputs, _, _, outputs), threads = weight.taps.shape, self._pool.threads
        upsample = len(out) > len(x)
        fits = (x.shape[0] << upsample, x.shape[1] << upsample, outputs) == out.shape
        assert fits and x.shape[2] == inputs and not inputs % MARGIN, "kernels check no bounds"
        arena = Arena()

        def scratch(*shape: int) -> Tensor:
            wider = threads, *shape[:-1], shape[-1] + MARGIN
            return arena.zeros(wider, torch.float32)[..., : shape[-1]]

        panels = outputs // PANEL
        filters = arena.zeros((POINTS, POINTS, panels * inputs + 1, PANEL), torch.float32)
        filters = filters[:, :, :-1].unflatten(2, (panels, inputs))
        self._launch(kernels.pack_filters, panels, weight.taps, scratch(POINTS, 3, PANEL), filters)

        norm, affine = kernels.PLAIN, torch.empty(2, 0)
        if activation:
            norm = kernels.PIXEL_NORM if activation.by_length else kernels.GROUP_NORM
            affine = torch.stack([activation.gain, activation.shift])
        rows, columns = math.ceil(len(out) / TILE), math.ceil(out.shape[1] / (ACROSS * TILE))
        down = min(max(rows * columns // threads, 1), DOWN)  # so that every thread has a task
        tiles, width = down * ACROSS + 1, ACROSS * TILE + 2
        self._launch(
            kernels.convolve,
            math.ceil(rows / down) * columns,
            *(x, norm, affine, int(upsample), filters, weight.bias, out, int(add)),
            scratch(down * TILE + 2, width, inputs),
            scratch(POINTS, width, max(inputs, outputs)),
            scratch(POINTS, POINTS, tiles, inputs),
            scratch(POINTS, POINTS, tiles, outputs),
        )
