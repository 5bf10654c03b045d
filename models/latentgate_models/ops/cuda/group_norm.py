"""Group norm for images whose channels lie together, as fast convolutions want them.

Torch's own kernel first moves the channels apart, and gives each group only one block of threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

PARTS = 512  # at most, of one image's pixels
TILE = 8192  # values


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or input.ndim != 4:
            return super().forward(input)
        x = input.contiguous(memory_format=torch.channels_last)
        out, pixels, groups = torch.empty_like(x), x.shape[2] * x.shape[3], self.num_groups
        size = self.num_channels // groups
        padded = triton.next_power_of_2(groups), triton.next_power_of_2(size)
        tall = max(TILE // (padded[0] * padded[1]), 1)
        each = triton.cdiv(pixels, PARTS * tall) * tall
        grid, sizes = (triton.cdiv(pixels, each), len(x)), (groups, size, tall, *padded)
        moments = x.new_empty((*grid, 2, groups), dtype=torch.float32)
        _measure[grid](x, moments, pixels, each, *sizes, num_warps=8)
        given = x, moments.sum(0), self.weight, self.bias, out, self.eps
        _normalize[grid](*given, pixels, each, *sizes, num_warps=8)
        return out


@triton.jit
def _tile(
    first: tl.tensor,
    pixels: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TALL: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
    ALL_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of [pixels, groups, channels of a group] in this image, and which exist."""
    rows = (first + tl.arange(0, TALL))[:, None, None]
    groups, members = tl.arange(0, ALL_GROUPS)[None, :, None], tl.arange(0, ALL_SIZE)[None, None, :]
    places = ((tl.program_id(1).to(tl.int64) * pixels + rows) * GROUPS + groups) * SIZE + members
    return places, (rows < pixels) & (groups < GROUPS) & (members < SIZE)


@triton.jit(do_not_specialize=["pixels", "each"])
def _measure(
    x: tl.tensor,
    moments: tl.tensor,
    pixels: tl.tensor,
    each: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TALL: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
    ALL_SIZE: tl.constexpr,
) -> None:
    """What a part of an image adds to each group's mean and mean square."""
    part, groups = tl.program_id(0), tl.arange(0, ALL_GROUPS)
    sums = tl.zeros([TALL, ALL_GROUPS], tl.float32)
    squares = tl.zeros([TALL, ALL_GROUPS], tl.float32)
    for first in range(part * each, (part + 1) * each, TALL):
        places, inside = _tile(first, pixels, GROUPS, SIZE, TALL, ALL_GROUPS, ALL_SIZE)
        values = tl.load(x + places, inside, 0.0).to(tl.float32)
        sums, squares = sums + tl.sum(values, 2), squares + tl.sum(values * values, 2)
    own = moments + (part * tl.num_programs(1) + tl.program_id(1)) * (2 * GROUPS) + groups
    tl.store(own, tl.sum(sums, 0) / (pixels * SIZE), groups < GROUPS)
    tl.store(own + GROUPS, tl.sum(squares, 0) / (pixels * SIZE), groups < GROUPS)


@triton.jit(do_not_specialize=["pixels", "each"])
def _normalize(
    x: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    each: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TALL: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
    ALL_SIZE: tl.constexpr,
) -> None:
    groups, members = tl.arange(0, ALL_GROUPS)[None, :, None], tl.arange(0, ALL_SIZE)[None, None, :]
    own, real = moments + tl.program_id(1) * (2 * GROUPS) + groups, groups < GROUPS
    mean, square = tl.load(own, real, 0.0), tl.load(own + GROUPS, real, 0.0)
    channels, real = groups * SIZE + members, real & (members < SIZE)
    gain = tl.load(weight + channels, real) * tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    shift = tl.load(bias + channels, real) - mean * gain
    for first in range(tl.program_id(0) * each, (tl.program_id(0) + 1) * each, TALL):
        places, inside = _tile(first, pixels, GROUPS, SIZE, TALL, ALL_GROUPS, ALL_SIZE)
        tl.store(out + places, tl.load(x + places, inside) * gain + shift, inside)
