"""A VAE's encoder and decoder on the CPU kernels. Between layers an image is [height, width, C].

Each norm, activation, upsampling and residual sum is part of the convolution beside it, and a
residual block adds to its input in place. So at most two images exist at once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_qwenimage as qwen
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from latentgate_models.image.vae import encode_decode, tiling
from latentgate_models.ops.cpu.conv.backend import Activation, ConvOps, Filter, unit_of
from latentgate_models.ops.layer import PackedLinear
from latentgate_models.ops.rounding import Precision

HALVES = Encoder, Decoder, qwen.QwenImageEncoder3d, qwen.QwenImageDecoder3d
RESNETS = ResnetBlock2D, qwen.QwenImageResidualBlock
BLOCKS = "DownEncoderBlock2D", "UpDecoderBlock2D"  # others order their layers in other ways
WIDTHS = 32  # channels must come in these, so that every pixel is whole panels
BAND = 2**20  # values that a shortcut widens to float32 at once

Layer = Callable[[Tensor], Tensor]


def use_kernels(vae: Any, precision: Precision) -> bool:
    """Returns whether it has only layers that the kernels know. Otherwise it stays as it is."""
    halves = [getattr(vae, name, None) for name in ("encoder", "decoder")]
    if not all(type(half) in HALVES and _is_supported(half, vae.config) for half in halves):
        return False
    ops = ConvOps(torch.get_num_threads())
    for half in vae.encoder, vae.decoder:
        half.forward = KernelForward(half, ops, exact=precision == "none")
    return True


def _is_supported(half: Any, config: Any) -> bool:
    blocks = *config.get("down_block_types", ()), *config.get("up_block_types", ())
    resnets = [layer for layer in half.modules() if type(layer) in RESNETS]
    return (
        set(blocks) <= set(BLOCKS)
        and half.conv_in.weight.shape[2:].numel() == 9  # a video's is cut to one frame
        and all(type(each.nonlinearity) is nn.SiLU for each in resnets)
        and all(isinstance(each.norm1, nn.GroupNorm | qwen.QwenImageRMS_norm) for each in resnets)
        and not any(size % WIDTHS for each in resnets for size in each.conv1.weight.shape[:2])
    )


class KernelForward:
    """Images are kept in 16 bits between layers, unless they are `exact` and not very large."""

    def __init__(self, half: Any, ops: ConvOps, exact: bool) -> None:
        self._ops, self._exact, self._in_torch = ops, exact, half.forward
        self._video = half.conv_in.weight.ndim == 5
        self._first, self._channels = half.conv_in, half.conv_out.out_channels
        if decodes := hasattr(half, "up_blocks"):
            blocks = [half.mid_block, *half.up_blocks]
        else:
            blocks = [*half.down_blocks, half.mid_block]
        self._growth = 4 ** (len(half.up_blocks) - 1) if decodes else 1
        self._layers = [self._layer(layer) for block in blocks for layer in _layers(block)]
        self._norm = half.norm_out if self._video else half.conv_norm_out
        self._last = _filter(half.conv_out)

    def __call__(self, batch: Tensor) -> Tensor:
        if batch.requires_grad:
            return self._in_torch(batch)
        images = batch[:, :, 0] if self._video else batch
        out = torch.stack([self._forward(x) for x in images.permute(0, 2, 3, 1)])
        out = out.permute(0, 3, 1, 2)
        return out[:, :, None] if self._video else out

    def _forward(self, x: Tensor) -> Tensor:
        exact = self._exact and x[..., 0].numel() * self._growth <= encode_decode.WHOLE_PIXELS
        kept = torch.float32 if exact else torch.float16
        x = self._in_bands(self._first, x, kept, self._first.out_channels)
        for layer in self._layers:
            x = layer(x)
        out = self._ops.image(len(x), x.shape[1], len(self._last.bias), torch.float32)
        self._ops.convolve(x, self._activation(self._norm, x), self._last, out)
        return out[..., : self._channels]

    def _layer(self, layer: Any) -> Layer:
        if type(layer) in RESNETS:
            shortcut = None
            if (weight := getattr(layer.conv_shortcut, "weight", None)) is not None:
                shortcut = PackedLinear(self._ops, weight.flatten(1), layer.conv_shortcut.bias)
            filters = _filter(layer.conv1), _filter(layer.conv2)
            return partial(self._resnet, layer, shortcut, *filters)
        resamples = type(layer) is qwen.QwenImageResample
        if type(layer) is Upsample2D or (resamples and layer.mode.startswith("up")):
            return partial(self._upsample, _filter(layer.resample[1] if resamples else layer.conv))
        if type(layer) is Downsample2D or resamples:
            return lambda x: self._in_bands(layer, x, x.dtype)
        return partial(self._attention, layer)

    def _resnet(
        self, resnet: Any, shortcut: PackedLinear | None, first: Filter, second: Filter, x: Tensor
    ) -> Tensor:
        inner = self._ops.image(len(x), x.shape[1], len(first.bias), x.dtype)
        self._ops.convolve(x, self._activation(resnet.norm1, x), first, inner)
        if shortcut:
            channels, rows = inner.shape[2], max(BAND // x[0].numel(), 1)
            fits = channels <= x.shape[2]
            out = x[..., :channels] if fits else torch.empty_like(inner)
            for source, target in zip(x.split(rows), out.split(rows), strict=True):
                target.copy_(_in_units(shortcut, source, x.dtype, x.dtype))
            x = out
        self._ops.convolve(inner, self._activation(resnet.norm2, inner), second, x, add=True)
        return x

    def _upsample(self, weight: Filter, x: Tensor) -> Tensor:
        out = self._ops.image(2 * len(x), 2 * x.shape[1], len(weight.bias), x.dtype)
        self._ops.convolve(x, None, weight, out)
        return out

    def _attention(self, layer: nn.Module, x: Tensor) -> Tensor:
        out = _in_units(partial(self._on_frame, layer), x.permute(2, 0, 1)[None], x.dtype, x.dtype)
        return x.copy_(out[0].permute(1, 2, 0))

    def _activation(self, norm: Any, x: Tensor) -> Activation:
        if self._video:
            gain = norm.gamma.flatten() * norm.scale
            return Activation(gain, torch.zeros_like(gain), by_length=True)
        mean, variance = self._ops.group_moments(x, norm.num_groups)
        gain = norm.weight * (variance + norm.eps).rsqrt()
        return Activation(gain, norm.bias - mean * gain)

    def _in_bands(
        self, layer: nn.Module, x: Tensor, kept: torch.dtype, channels: int = 0
    ) -> Tensor:
        """For the few convolutions that torch runs: those with a stride, or with few inputs."""
        run = partial(_in_units, partial(self._on_frame, layer), given=x.dtype, kept=kept)
        whole = x.permute(2, 0, 1)[None]
        out = tiling.in_bands(run, whole, dtype=torch.float32, kept=kept, channels=channels)
        return out[0].permute(1, 2, 0)

    def _on_frame(self, layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x[:, :, None])[:, :, 0] if self._video else layer(x)


def _in_units(layer: Layer, x: Tensor, given: torch.dtype, kept: torch.dtype) -> Tensor:
    """A layer of torch's, from an image's stored numbers to those to store."""
    return layer(x.float() * unit_of(given)) / unit_of(kept)


def _layers(block: Any) -> Iterator[nn.Module]:
    """A block's layers, in the order that they run."""
    if not hasattr(block, "resnets"):
        yield block
        return
    attentions = iter(getattr(block, "attentions", ()))
    for resnet in block.resnets:
        yield resnet
        if attention := next(attentions, None):
            yield attention
    yield from getattr(block, "upsamplers", None) or getattr(block, "downsamplers", None) or ()


def _filter(layer: Any) -> Filter:
    """The layer's own weight becomes a view of it, so there is no second copy."""
    shape = layer.weight.shape
    packed = Filter.of(layer.weight.reshape(*shape[:2], 3, 3), layer.bias)
    layer.weight.data = packed.taps[..., : shape[0]].permute(3, 0, 1, 2).view(shape)
    return packed
