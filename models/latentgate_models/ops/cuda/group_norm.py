"""Group norm for images whose channels lie together, as fast convolutions want them.

Torch's own kernel first moves the channels apart, and gives each group only one thread block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

PARTS = 1024  # at most, of one image's pixels
TILE = 4096  # values


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or input.ndim != 4:
            return super().forward(input)
        x = input.contiguous(memory_format=torch.channels_last)
        (images, channels), pixels = x.shape[:2], x.shape[2] * x.shape[3]
        tile_n = triton.next_power_of_2(channels)
        tile_m = max(TILE // tile_n, 1)
        each = triton.cdiv(pixels, PARTS * tile_m) * tile_m
        grid, sizes = (triton.cdiv(pixels, each), images), (pixels, each, channels, tile_m, tile_n)
        parts = x.new_empty((*grid, 2, channels), dtype=torch.float32)
        out, groups = torch.empty_like(x), self.num_groups
        # Triton launches on the thread's current GPU, which on a VAE's threads is the first.
        with torch.cuda.device_of(x):
            _measure[grid](x, parts, *sizes)
            # [images, (mean, mean square), groups]
            moments = parts.sum(0).unflatten(2, (groups, -1)).mean(3)
            _normalize[grid](x, moments, self.weight, self.bias, out, self.eps, groups, *sizes)
        return out


@triton.jit
def _tile(
    first: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of [pixels, channels] in this program's image, and which of them exist."""
    rows, columns = (first + tl.arange(0, TILE_M))[:, None], tl.arange(0, TILE_N)[None, :]
    places = (tl.program_id(1).to(tl.int64) * pixels + rows) * CHANNELS + columns
    return places, (rows < pixels) & (columns < CHANNELS)


@triton.jit(do_not_specialize=["pixels", "each"])
def _measure(
    x: tl.tensor,
    parts: tl.tensor,
    pixels: tl.tensor,
    each: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """What `each` pixels add to every channel's mean and mean square."""
    part, columns = tl.program_id(0), tl.arange(0, TILE_N)
    sums, squares = tl.zeros([TILE_M, TILE_N], tl.float32), tl.zeros([TILE_M, TILE_N], tl.float32)
    for first in range(part * each, (part + 1) * each, TILE_M):
        places, inside = _tile(first, pixels, CHANNELS, TILE_M, TILE_N)
        values = tl.load(x + places, inside, 0.0).to(tl.float32)
        sums, squares = sums + values, squares + values * values
    own = parts + (part * tl.num_programs(1) + tl.program_id(1)) * (2 * CHANNELS) + columns
    tl.store(own, tl.sum(sums, 0) / pixels, columns < CHANNELS)
    tl.store(own + CHANNELS, tl.sum(squares, 0) / pixels, columns < CHANNELS)


@triton.jit(do_not_specialize=["pixels", "each"])
def _normalize(
    x: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    pixels: tl.tensor,
    each: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    part, columns = tl.program_id(0), tl.arange(0, TILE_N)[None, :]
    own = moments + tl.program_id(1) * (2 * GROUPS) + columns // (CHANNELS // GROUPS)
    real = columns < CHANNELS
    mean, square = tl.load(own, real, 0.0), tl.load(own + GROUPS, real, 0.0)
    gain = tl.load(weight + columns, real) * tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    shift = tl.load(bias + columns, real) - mean * gain
    for first in range(part * each, (part + 1) * each, TILE_M):
        places, inside = _tile(first, pixels, CHANNELS, TILE_M, TILE_N)
        tl.store(out + places, tl.load(x + places, inside) * gain + shift, inside)
