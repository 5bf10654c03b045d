"""U-Nets: Stable Diffusion 1.5 and XL, and unconditional models of pixels."""

import re
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.contract.image import Size
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, Family, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder, side_by_side
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import Schedule, VarianceExploding, read_diffusion
from latentgate_models.image.vae.encode_decode import Autoencoder, Vae


class LatentUnet(Family):
    chunked = True

    def __init__(self, components: Components, family_defaults: Defaults) -> None:
        super().__init__(components, family_defaults)
        self.schedule = self.read_schedule(components)
        self.network = components.network("unet", diffusers.UNet2DConditionModel)
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL))
        self.sizes = Sizes(_native(self.network, self.autoencoder.factor), self.autoencoder.factor)
        if self.network.config.time_cond_proj_dim:  # a latent consistency model
            self.guidance = "embedded"

    def _embedded_scale(self, scale: Tensor) -> Tensor | None:
        if not (width := self.network.config.time_cond_proj_dim):
            return None
        return get_timestep_embedding(1000 * (scale - 1), width).to(self.dtype)


class Sd1(LatentUnet):
    """Early exports have wrong values in their configs, which diffusers corrects, and so do we."""

    def __init__(self, components: Components) -> None:
        lcm = components.index["_class_name"] == "LatentConsistencyModelPipeline"
        super().__init__(components, Defaults(4, 8.5) if lcm else Defaults(50, 7.5))
        self.text_encoders = (TextEncoder(components, "", transformers.CLIPTextModel),)
        early = re.match(r"0\.[0-8]\.", components.config("unet").get("_diffusers_version", ""))
        if early and isinstance(side := self.network.config.sample_size, int) and side < 64:
            self.sizes = Sizes(square(64 * self.autoencoder.factor), self.autoencoder.factor)

    @classmethod
    def read_schedule(cls, components: Components) -> Schedule:
        return read_diffusion(components.scheduler() | {"clip_sample": False, "steps_offset": 1})

    def encode(self, prompt: str) -> Condition:
        (clip,) = self.text_encoders
        masked = getattr(clip.network.config, "use_attention_mask", False)
        ids, mask = clip.chunks(prompt)
        states = clip.network(ids, mask if masked else None).last_hidden_state
        return (states.flatten(0, 1)[None],)

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return self.network(
            x, timestep, *condition, timestep_cond=self._embedded_scale(scale)
        ).sample


class Sdxl(LatentUnet):
    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(50, 5.0))
        self.text_encoders = (
            TextEncoder(components, "", transformers.CLIPTextModel),
            TextEncoder(components, "_2", transformers.CLIPTextModelWithProjection),
        )
        self._zeros = components.index.get("force_zeros_for_empty_prompt", True)

    @classmethod
    def check(cls, components: Components) -> None:
        super().check(components)
        if components.config("vae").get("latents_mean"):
            raise LoadError("its VAE has latents_mean and latents_std")

    def encode(self, prompt: str) -> Condition:
        states, clips = zip(
            *(each.encode_chunks(prompt) for each in self.text_encoders), strict=True
        )
        return side_by_side(states), clips[1].text_embeds[:1]

    def unconditional(self) -> Condition:
        empty = super().unconditional()
        return tuple(map(torch.zeros_like, empty)) if self._zeros else empty

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, pooled = condition
        size = [side * self.autoencoder.factor for side in x.shape[2:]]
        frame = timestep.new_tensor([*size, 0, 0, *size])  # original size, crop, final size
        added = {"text_embeds": pooled, "time_ids": frame.expand(len(x), 6)}
        embedded = self._embedded_scale(scale)
        return self.network(
            x, timestep, prompt_embeds, timestep_cond=embedded, added_cond_kwargs=added
        ).sample


class PixelUnet(Family):
    """It reads no prompt."""

    guidance = "none"

    def __init__(self, components: Components) -> None:
        super().__init__(
            components, Defaults(50 if "DDIM" in components.index["_class_name"] else 1000)
        )
        self.network = components.network("unet", diffusers.UNet2DModel)
        self.sizes = Sizes(_native(self.network, 1))
        self.schedule, channels = self.read_schedule(components), self.network.config.in_channels
        if isinstance(self.schedule, VarianceExploding):  # its pixels lie in [0, 1]
            self.autoencoder = Autoencoder(channels, scale=0.5, shift=0.5)
        else:
            self.autoencoder = Autoencoder(channels)

    @classmethod
    def read_schedule(cls, components: Components) -> Schedule:
        if (config := components.scheduler())["_class_name"] == "ScoreSdeVeScheduler":
            return VarianceExploding(config["sigma_min"], config["sigma_max"])
        return read_diffusion(config)

    def encode(self, prompt: str) -> Condition:
        return ()

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return self.network(x, timestep).sample[:, : x.shape[1]]


def _native(unet: Any, factor: int) -> Size:
    side = unet.config.sample_size
    return square(side * factor) if isinstance(side, int) else (side[1] * factor, side[0] * factor)
