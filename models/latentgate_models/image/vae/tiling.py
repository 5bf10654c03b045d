"""Encodes and decodes a large image in tiles, with no seams and a fraction of the memory.

Tiles that go through the whole network apart disagree in brightness and colour, since each group
norm sees only its own tile. Nor can a sample stand in for the image: these VAEs put up to a third
of a group's variance into one spot. So the tiles, which are bands of rows, go through one
convolution at a time. Between convolutions the image is kept in bf16, and measured exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TILE = 2**23  # values in a band: channels x rows x columns
KEPT = torch.bfloat16  # fp16 would overflow in SDXL's VAE


def encode_in_tiles(vae: Any, pixels: Tensor) -> Tensor:
    """The likeliest VAE latents for one image's pixels, [1, 3, height, width]."""
    encoder, dtype = vae.encoder, pixels.dtype
    x = in_bands(encoder.conv_in, pixels, dtype=dtype, channels=encoder.conv_in.out_channels)
    for block in encoder.down_blocks:
        for resnet in block.resnets:
            x = _resnet(resnet, x, dtype)
        for downsampler in block.downsamplers or ():
            x = in_bands(downsampler, x, dtype=dtype)
    x = _convolve(
        encoder.conv_norm_out, encoder.conv_act, encoder.conv_out, encoder.mid_block(x.to(dtype))
    )
    mean, _ = (vae.quant_conv or nn.Identity())(x).chunk(2, 1)
    return mean


def decode_in_tiles(vae: Any, raw: Tensor) -> Tensor:
    """Pixels for one image's VAE latents, [1, channels, rows, columns]."""
    decoder, dtype = vae.decoder, raw.dtype
    # At latent resolution the image is small, and attention must see all of it.
    x = decoder.mid_block(decoder.conv_in((vae.post_quant_conv or nn.Identity())(raw)))
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = _resnet(resnet, x, dtype)
        for upsampler in block.upsamplers or ():
            x = in_bands(upsampler, x, dtype=dtype)
    norm = _measured(decoder.conv_norm_out, x)
    last = partial(_convolve, norm, decoder.conv_act, decoder.conv_out)
    return in_bands(last, x, dtype=dtype, kept=dtype)


def _resnet(resnet: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    first = partial(_convolve, _measured(resnet.norm1, x), resnet.nonlinearity, resnet.conv1)
    inner = in_bands(first, x, dtype=dtype)
    second = partial(_convolve, _measured(resnet.norm2, inner), resnet.nonlinearity, resnet.conv2)
    shortcut = resnet.conv_shortcut or nn.Identity()
    return in_bands(lambda inner, x: second(inner) + shortcut(x), inner, x, dtype=dtype)


def _convolve(norm: Any, activation: Any, convolution: Any, x: Tensor) -> Tensor:
    return convolution(activation(norm(x)))


def in_bands(
    layer: Callable[..., Tensor],
    *inputs: Tensor,
    dtype: torch.dtype,
    kept: torch.dtype = KEPT,
    channels: int = 0,
) -> Tensor:
    """`layer(*inputs)`, for a layer that looks one row up and down, and may double or halve the
    image. `channels` are its output's, if those should set the size of a band."""
    height, width = inputs[0].shape[2:]
    rows, whole = _band_rows(inputs[0], channels), None
    for top in range(0, height, rows):
        above = min(top, 2)  # even, so that a stride falls on the same rows as in the whole image
        band = layer(*(x[:, :, top - above : top + rows + 1].to(dtype) for x in inputs))
        start, skip, count, total = (n * band.shape[3] // width for n in (top, above, rows, height))
        if whole is None:
            shape = 1, total, band.shape[3], band.shape[1]  # so that a band is contiguous
            whole = band.new_empty(shape, dtype=kept).permute(0, 3, 1, 2)
        whole[:, :, start : start + count] = band[:, :, skip : skip + count]
    assert whole is not None
    return whole


def _measured(norm: nn.GroupNorm, x: Tensor) -> Callable[[Tensor], Tensor]:
    """`norm`, for any band of `x`, with the statistics of all of `x`."""
    sums = torch.zeros(2, x.shape[1], device=x.device)
    for band in map(Tensor.float, x.split(_band_rows(x), 2)):
        sums += torch.stack([band.sum((0, 2, 3)), band.square().sum((0, 2, 3))])
    groups = (sums / x[0, 0].numel()).view(2, norm.num_groups, -1)
    mean, square = groups.mean(2, keepdim=True).expand_as(groups).flatten(1)
    moments = mean.to(norm.weight), (square - mean**2).clamp(min=0).to(norm.weight)
    return lambda band: F.batch_norm(band, *moments, norm.weight, norm.bias, eps=norm.eps)


def _band_rows(x: Tensor, channels: int = 0) -> int:
    return max(TILE // ((channels or x.shape[1]) * x.shape[3]) // 2, 1) * 2
