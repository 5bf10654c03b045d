"""U-Nets: Stable Diffusion 1.5 and XL, and unconditional models of pixels."""

import re
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.image.codec import Codec, Vae
from latentgate_models.image.defaults import Defaults
from latentgate_models.image.families.base import Condition, Family, square
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Reader
from latentgate_models.image.schedules import Schedule, VarianceExploding, read_diffusion
from latentgate_models.image.sizes import Size, Sizes


class LatentUnet(Family):
    def __init__(self, parts: Parts, usual: Defaults) -> None:
        super().__init__(parts, usual)
        self.schedule = self.read_schedule(parts)
        self.network = parts.network("unet", diffusers.UNet2DConditionModel)
        self.codec = Vae(parts.network("vae", diffusers.AutoencoderKL))
        self.sizes = Sizes(_native(self.network, self.codec.factor), self.codec.factor)

    @classmethod
    def check(cls, parts: Parts) -> None:
        super().check(parts)
        if parts.config("unet").get("time_cond_proj_dim"):
            raise LoadError("latent consistency models (time_cond_proj_dim) are not supported")


class Sd1(LatentUnet):
    """Early exports have wrong values in their configs, which diffusers corrects, and so do we."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Defaults(50, 7.5))
        self.readers = (Reader(parts, "", transformers.CLIPTextModel),)
        early = re.match(r"0\.[0-8]\.", parts.config("unet").get("_diffusers_version", ""))
        if early and isinstance(side := self.network.config.sample_size, int) and side < 64:
            self.sizes = Sizes(square(64 * self.codec.factor), self.codec.factor)

    @classmethod
    def read_schedule(cls, parts: Parts) -> Schedule:
        return read_diffusion(parts.scheduler() | {"clip_sample": False, "steps_offset": 1})

    def encode(self, prompt: str) -> Condition:
        (clip,) = self.readers
        masked = getattr(clip.network.config, "use_attention_mask", False)
        mask = clip.tokens(prompt).attention_mask if masked else None
        return (clip.read(prompt, attention_mask=mask).last_hidden_state,)

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return self.network(x, time, *condition).sample


class Sdxl(LatentUnet):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Defaults(50, 5.0))
        self.readers = (
            Reader(parts, "", transformers.CLIPTextModel),
            Reader(parts, "_2", transformers.CLIPTextModelWithProjection),
        )
        self._zeros = parts.index.get("force_zeros_for_empty_prompt", True)

    @classmethod
    def check(cls, parts: Parts) -> None:
        super().check(parts)
        if parts.config("vae").get("latents_mean"):
            raise LoadError("an SDXL VAE with latents_mean and latents_std is not supported")

    def encode(self, prompt: str) -> Condition:
        clips = [reader.read(prompt, output_hidden_states=True) for reader in self.readers]
        return torch.cat([clip.hidden_states[-2] for clip in clips], -1), clips[1].text_embeds

    def unprompted(self) -> Condition:
        empty = super().unprompted()
        return tuple(map(torch.zeros_like, empty)) if self._zeros else empty

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        words, pooled = condition
        size = [side * self.codec.factor for side in x.shape[2:]]
        frame = time.new_tensor([*size, 0, 0, *size])  # original size, crop's corner, final size
        added = {"text_embeds": pooled, "time_ids": frame.expand(len(x), 6)}
        return self.network(x, time, words, added_cond_kwargs=added).sample


class PixelUnet(Family):
    """It reads no prompt."""

    guidance = "none"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Defaults(50 if "DDIM" in parts.index["_class_name"] else 1000))
        self.network = parts.network("unet", diffusers.UNet2DModel)
        self.sizes = Sizes(_native(self.network, 1))
        self.schedule, channels = self.read_schedule(parts), self.network.config.in_channels
        if isinstance(self.schedule, VarianceExploding):
            self.codec = Codec(channels, scale=0.5, shift=0.5)  # its pixels lie in [0, 1]
        else:
            self.codec = Codec(channels)

    @classmethod
    def read_schedule(cls, parts: Parts) -> Schedule:
        if (config := parts.scheduler())["_class_name"] == "ScoreSdeVeScheduler":
            return VarianceExploding(config["sigma_min"], config["sigma_max"])
        return read_diffusion(config)

    def encode(self, prompt: str) -> Condition:
        return ()

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return self.network(x, time).sample[:, : x.shape[1]]


def _native(unet: Any, factor: int) -> Size:
    side = unet.config.sample_size
    return square(side * factor) if isinstance(side, int) else (side[1] * factor, side[0] * factor)
