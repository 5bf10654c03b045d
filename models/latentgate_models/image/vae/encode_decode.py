"""VAE encode and decode: between pixels, [batch, 3, height, width] in [-1, 1], and latents."""

from functools import cached_property
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import (
    QwenImageCausalConv3d,
    QwenImageRMS_norm,
)
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.contract.image import Size
from latentgate_models.image.vae.tiling import decode_in_tiles, encode_in_tiles

WHOLE_PIXELS = 1024 * 1024  # a larger image is encoded and decoded in tiles
WHOLE_PREVIEW = 64  # an image up to this many pixels a side is cheap enough to decode for a preview


class Autoencoder:
    """For pixel-space models, whose latents are `pixels * scale + shift`. VAEs subclass it."""

    factor = 1  # pixels along the side of one latent
    tiled = False  # even a smaller image, where memory is short
    on_kernels = False  # they need no tiles

    def __init__(self, channels: int, scale: float = 1.0, shift: float = 0.0) -> None:
        self.channels, self._scale, self._shift = channels, scale, shift

    def shape(self, size: Size) -> tuple[int, int, int]:
        return self.channels, size[1] // self.factor, size[0] // self.factor

    def encode(self, pixels: Tensor) -> Tensor:
        pixels = pixels.mean(1, keepdim=True) if self.channels == 1 else pixels
        return pixels * self._scale + self._shift

    def decode(self, latents: Tensor) -> Tensor:
        return ((latents - self._shift) / self._scale).expand(-1, 3, -1, -1)

    def preview(self, latents: Tensor) -> Tensor:
        """A cheap approximation of `decode`, which may be smaller."""
        return self.decode(latents)


class Vae(Autoencoder):
    """Owns the scale and shift between a VAE's latents and a network's."""

    def __init__(self, vae: Any, shifted: bool = False) -> None:
        self.vae, config = vae.to(memory_format=torch.channels_last), vae.config
        self.channels = config.latent_channels
        self.factor = self._vae_factor = 2 ** (len(config.block_out_channels) - 1)
        self._mean: Any = (config.shift_factor or 0.0) if shifted else 0.0
        self._std: Any = 1 / config.get("scaling_factor", 1.0)

    def encode(self, pixels: Tensor) -> Tensor:
        return self._normalised(self._encode(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        raw = self._raw(latents).to(self.vae.dtype)
        if self._is_whole(raw[0, 0].numel() * self._vae_factor**2):
            return self.vae.decode(raw).sample.float()
        return torch.cat([decode_in_tiles(self.vae, one) for one in raw.split(1)]).float()

    def preview(self, latents: Tensor) -> Tensor:
        if max(latents.shape[-2:]) * self.factor <= WHOLE_PREVIEW:
            return self.decode(latents)
        weight, bias = self._colours
        return F.conv2d(self._raw(latents), weight[:, :, None, None], bias)

    @cached_property
    def _colours(self) -> tuple[Tensor, Tensor]:
        """The affine map that best takes a latent to the mean colour of its pixels."""
        corners = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(0)) * 3 - 1.5
        swatch = F.interpolate(corners, size=16 * self._vae_factor, mode="bilinear").clamp(-1, 1)
        raw = self._encode(swatch.to(self.vae.device))[0].flatten(1).T.cpu()  # [256, channels]
        colours = F.avg_pool2d(swatch, self._vae_factor)[0].flatten(1).T  # [256, 3]
        # Channels that hold texture hardly vary on a swatch. The ridge keeps their weights small.
        centred = raw - raw.mean(0)
        gram = centred.T @ centred
        ridge = 0.02 * gram.diagonal().mean() * torch.eye(len(gram))
        weight = torch.linalg.solve(gram + ridge, centred.T @ colours).T  # [3, channels]
        bias = colours.mean(0) - weight @ raw.mean(0)
        return weight.to(self.vae.device), bias.to(self.vae.device)

    def _encode(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.vae.dtype)
        if self._is_whole(pixels[0, 0].numel()):
            return self.vae.encode(pixels).latent_dist.mode().float()
        return torch.cat([encode_in_tiles(self.vae, one) for one in pixels.split(1)]).float()

    def _is_whole(self, pixels: int) -> bool:
        return self.on_kernels or (not self.tiled and pixels <= WHOLE_PIXELS)

    def _normalised(self, raw: Tensor) -> Tensor:
        return (raw - self._mean) / self._std

    def _raw(self, latents: Tensor) -> Tensor:
        return latents * self._std + self._mean


class _ChannelNorm(QwenImageRMS_norm):
    """torch's `normalize` is several times slower than a sum along an axis that is not the last."""

    def forward(self, x: Tensor) -> Tensor:
        squares = x.square().sum(1, keepdim=True, dtype=torch.float32).clamp_(min=1e-24)
        return (x * (self.scale * squares.rsqrt_()).to(x.dtype)).mul_(self.gamma).add_(self.bias)


class FrameVae(Vae):
    """Qwen-Image's: a video VAE, run on one frame.

    Its `encode` and `decode` keep earlier frames in the module, which two threads cannot share, so
    the halves are called directly. Its norms see one pixel at a time, and it is never tiled.
    """

    def __init__(self, vae: Any) -> None:
        self.vae, config = vae, vae.config
        self.channels = config.z_dim
        self.factor = self._vae_factor = vae.spatial_compression_ratio
        moments = torch.tensor([config.latents_mean, config.latents_std], device=vae.device)
        self._mean, self._std = moments[..., None, None]
        for layer in vae.modules():
            if isinstance(layer, QwenImageRMS_norm):
                layer.__class__ = _ChannelNorm
            # The other slices of a kernel would only meet padding.
            if isinstance(layer, QwenImageCausalConv3d) and layer._padding[4]:
                layer.weight.data = layer.weight[:, :, -1:].contiguous()
                layer._padding = (*layer._padding[:4], 0, 0)

    def decode(self, latents: Tensor) -> Tensor:
        raw = self._raw(latents).to(self.vae.dtype)[:, :, None]
        return self.vae.decoder(self.vae.post_quant_conv(raw))[:, :, 0].float()

    def _encode(self, pixels: Tensor) -> Tensor:
        moments = self.vae.quant_conv(self.vae.encoder(pixels.to(self.vae.dtype)[:, :, None]))
        return moments[:, : self.channels, 0].float()


class PatchVae(Vae):
    """FLUX.2's: each 2x2 patch becomes one latent, whose channels are standardised one by one."""

    def __init__(self, vae: Any) -> None:
        super().__init__(vae)
        self.channels, self.factor = 4 * self.channels, 2 * self.factor
        self._mean = vae.bn.running_mean.float()[:, None, None]
        self._std = (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()[:, None, None]

    def _normalised(self, raw: Tensor) -> Tensor:
        return super()._normalised(F.pixel_unshuffle(raw, 2))

    def _raw(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(super()._raw(latents), 2)
