"""U-Nets: Stable Diffusion 1.5 and XL, and unconditional models of pixels."""

from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.image.codec import Codec, Vae
from latentgate_models.image.families.base import Condition, Defaults, Family, square
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Reader
from latentgate_models.image.schedules import VarianceExploding, read_diffusion
from latentgate_models.image.sizes import Size, Sizes


class LatentUnet(Family):
    def __init__(self, parts: Parts, usual: Defaults) -> None:
        super().__init__(parts, usual)
        self.schedule = read_diffusion(parts.scheduler())
        self.network = parts.network("unet", diffusers.UNet2DConditionModel)
        if self.network.config.time_cond_proj_dim:
            raise LoadError("latent consistency models (time_cond_proj_dim) are not supported")
        self.codec = Vae(parts.network("vae", diffusers.AutoencoderKL))
        self.sizes = Sizes(_native(self.network, self.codec.factor), self.codec.factor)


class Sd1(LatentUnet):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Defaults(50, 7.5))
        self.readers = (Reader(parts, "", transformers.CLIPTextModel),)

    def encode(self, prompt: str) -> Condition:
        return (self.readers[0].read(prompt).last_hidden_state,)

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
        config, channels = parts.scheduler(), self.network.config.in_channels
        if config["_class_name"] == "ScoreSdeVeScheduler":
            self.schedule = VarianceExploding(config["sigma_min"], config["sigma_max"])
            self.codec = Codec(channels, scale=0.5, shift=0.5)  # its pixels lie in [0, 1]
        else:
            self.schedule, self.codec = read_diffusion(config), Codec(channels)

    def encode(self, prompt: str) -> Condition:
        return ()

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return self.network(x, time).sample[:, : x.shape[1]]


def _native(unet: Any, factor: int) -> Size:
    side = unet.config.sample_size
    return square(side * factor) if isinstance(side, int) else (side[1] * factor, side[0] * factor)
