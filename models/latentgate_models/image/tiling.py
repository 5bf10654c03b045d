"""Decodes a large image in tiles, so that memory stays bounded and no seam shows.

Tiles decoded apart disagree in brightness and colour, since attention and group norms see only
their own tile. So the layers at latent resolution, which hold the attention and take little memory,
see the whole image. The layers that upsample run tile by tile, and every tile uses the same group
statistics: those of a mosaic of patches from all over the image.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# In latents a side.
TILE = 64
MARGIN = 4  # around a tile: decoded, then dropped
PATCH = 8


def decode_in_tiles(vae: Any, raw: Tensor, tile: int = TILE) -> Tensor:
    """Pixels for one image's VAE latents, [1, channels, rows, columns]."""
    decoder, (first, *later) = vae.decoder, vae.decoder.up_blocks
    hidden = decoder.mid_block(decoder.conv_in((vae.post_quant_conv or nn.Identity())(raw)))
    for resnet in first.resnets:
        hidden = resnet(hidden, None)
    upsample = nn.Sequential(
        *first.upsamplers, *later, decoder.conv_norm_out, decoder.conv_act, decoder.conv_out
    )
    rows, columns, factor = *raw.shape[2:], 2 ** len(later)
    pixels = raw.new_empty(1, 3, rows * factor, columns * factor)
    with _first_statistics(upsample):
        upsample(hidden[:, :, _spread(rows, tile)][..., _spread(columns, tile)])
        for (y, y_kept, y_place), (x, x_kept, x_place) in product(
            _tiles(rows, tile, factor), _tiles(columns, tile, factor)
        ):
            pixels[..., y_place, x_place] = upsample(hidden[..., y, x])[..., y_kept, x_kept]
    return pixels


def _tiles(length: int, tile: int, factor: int) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis: the latents to decode, the pixels to keep, and their place in the image."""
    for start in range(0, length, tile):
        lead = min(start, MARGIN)
        yield (
            slice(start - lead, start + tile + MARGIN),
            slice(lead * factor, (lead + tile) * factor),
            slice(start * factor, (start + tile) * factor),
        )


def _spread(length: int, total: int) -> list[int]:
    """`total` positions along one axis, in evenly spaced runs of `PATCH`."""
    if length <= total:
        return list(range(length))
    count = total // PATCH
    starts = (int((i + 0.5) * length / count - PATCH / 2) for i in range(count))
    return [start + offset for start in starts for offset in range(PATCH)]


@contextmanager
def _first_statistics(network: nn.Module) -> Iterator[None]:
    """Each group norm measures its first input, and uses those statistics from then on."""
    measured: dict[nn.Module, list[Tensor]] = {}

    def forward(norm: nn.GroupNorm, x: Tensor) -> Tensor:
        if norm not in measured:
            groups = x[0].unflatten(0, (norm.num_groups, -1))  # [groups, channels, height, width]
            moments = torch.var_mean(groups, (1, 2, 3), correction=0)
            measured[norm] = [each.repeat_interleave(groups.shape[1]) for each in moments]
        variance, mean = measured[norm]
        return F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)

    norms = [layer for layer in network.modules() if isinstance(layer, nn.GroupNorm)]
    for norm in norms:
        vars(norm)["forward"] = partial(forward, norm)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]
