"""FLUX.1, Kontext and FLUX.2: joint attention over tokens with rotary positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.contract.image_limits import MAX_UPLOADS
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, Reference, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder, as_chat
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import read_flow
from latentgate_models.image.vae.encode_decode import PatchVae, Vae

NATIVE = 128  # VAE latents a side; no file of these checkpoints states it
REFERENCE_PIXELS = 1024 * 1024  # FLUX.2 scales a larger reference down to this


class Flux1(FlowFamily):
    def __init__(self, components: Components) -> None:
        self.network = components.network("transformer", diffusers.FluxTransformer2DModel)
        dev = self.network.config.guidance_embeds  # otherwise it is schnell
        super().__init__(
            components, Defaults(28, 3.5, None, 512) if dev else Defaults(4, 1.0, None, 256)
        )
        self.guidance = "embedded" if dev else "none"
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL), shifted=True)
        self.text_encoders = (
            TextEncoder(components, "", transformers.CLIPTextModel),
            TextEncoder(
                components, "_2", transformers.T5EncoderModel, self.defaults.max_sequence_length
            ),
        )
        self.sizes = Sizes(square(NATIVE * self.autoencoder.factor), 2 * self.autoencoder.factor)
        flow = read_flow(components.scheduler(), self.tokens(self.sizes.native))
        self.schedule = replace(flow, last=None)

    def encode(self, prompt: str) -> Condition:
        clip, t5 = self.text_encoders
        return t5.encode(prompt).last_hidden_state, clip.encode(prompt).pooler_output

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, pooled, *references = condition
        velocity = _over_patches(
            self.network,
            [F.pixel_unshuffle(each, 2) for each in (x, *references)],
            timestep,
            spacing=1,
            encoder_hidden_states=prompt_embeds,
            txt_ids=torch.zeros(prompt_embeds.shape[1], 3, device=x.device),
            pooled_projections=pooled,
            guidance=scale if self.guidance == "embedded" else None,
        )
        return F.pixel_shuffle(velocity, 2)


class FluxKontext(Flux1):
    references = range(2)

    def reference(self, image: Image.Image) -> Reference:
        """At the trained size that is nearest in shape."""
        width, height = (max(side - side % self.sizes.multiple, 1) for side in image.size)
        trained = pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
        size = min(trained, key=lambda size: abs(width / height - size[0] / size[1]))
        return Reference(image.resize(size, Image.Resampling.LANCZOS))


class Flux2(FlowFamily):
    """FLUX.2 dev."""

    references = range(MAX_UPLOADS + 1)
    layers = 10, 20, 30  # of the encoder; their outputs, side by side, are the text tokens

    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(50, 4.0, None, 512))
        self.guidance = "embedded"
        self._load(components, transformers.Mistral3ForConditionalGeneration, _as_mistral_chat)

    def _load(self, components: Components, encoder: Any, template: Any) -> None:
        self.network = components.network("transformer", diffusers.Flux2Transformer2DModel)
        self.autoencoder = PatchVae(components.network("vae", diffusers.AutoencoderKLFlux2))
        length = self.defaults.max_sequence_length
        self.text_encoders = (TextEncoder(components, "", encoder, length, template),)
        self.sizes = Sizes(square(NATIVE * self.autoencoder.factor // 2), self.autoencoder.factor)
        config = components.scheduler()
        flow = read_flow(config, self.tokens(self.sizes.native))
        shift = _fitted_shift if config.get("use_dynamic_shifting") else flow.shift
        self.schedule = replace(flow, shift=shift, last=None)

    def encode(self, prompt: str) -> Condition:
        (encoder,) = self.text_encoders
        layers = encoder.network.base_model(
            **encoder.tokenize(prompt), output_hidden_states=True, use_cache=False
        ).hidden_states
        return (torch.cat([layers[i] for i in self.layers], -1),)  # [1, length, 3 * width]

    def reference(self, image: Image.Image) -> Reference:
        """At its own size, or a megapixel, and cropped to whole patches."""
        patch = self.sizes.multiple
        scale = min(math.sqrt(REFERENCE_PIXELS / math.prod(image.size)), 1)
        width, height = (max(int(side * scale), patch) for side in image.size)
        left, top = width % patch // 2, height % patch // 2
        box = left, top, left + width - width % patch, top + height - height % patch
        return Reference(image.resize((width, height), Image.Resampling.LANCZOS).crop(box))

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, *references = condition
        return _over_patches(
            self.network,
            [x, *references],
            timestep,
            spacing=10,
            encoder_hidden_states=prompt_embeds,
            txt_ids=F.pad(torch.arange(prompt_embeds.shape[1], device=x.device)[:, None], (3, 0)),
            guidance=scale if self.guidance == "embedded" else None,
        )


class Flux2Klein(Flux2):
    layers = 9, 18, 27

    def __init__(self, components: Components) -> None:
        distilled = components.index.get("is_distilled", False)
        defaults = Defaults(*(4, 1.0) if distilled else (50, 4.0), None, 512)
        FlowFamily.__init__(self, components, defaults)
        self.guidance = "none" if distilled else "classifier-free"
        self._load(components, transformers.Qwen3Model, partial(as_chat, thinking=False))


def _over_patches(
    network: Any,
    grids: Sequence[Tensor],
    timestep: Tensor,
    spacing: int,
    txt_ids: Tensor,
    **inputs: Any,
) -> Tensor:
    """The output for the first of `grids`, each [batch, channels, rows, columns].

    The others are references. All become one row of tokens, `spacing` apart on the first axis.
    """
    x, ids = grids[0], []
    for i, grid in enumerate(grids):
        places = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in grid.shape[2:]))
        ids.append(F.pad(places, (1, 0), value=i * spacing))  # [patches, 3]: image, row, column
    tokens = network(
        torch.cat([grid.flatten(2) for grid in grids], 2).mT,
        timestep=timestep / 1000,
        img_ids=F.pad(torch.cat(ids), (0, txt_ids.shape[1] - 3)).to(txt_ids),
        txt_ids=txt_ids,
        **inputs,
    ).sample
    return tokens[:, : len(ids[0])].mT.reshape(x.shape)


def _as_mistral_chat(tokenizer: Any, prompt: str) -> str:
    return tokenizer.apply_chat_template(format_input([prompt])[0], tokenize=False)


def _fitted_shift(tokens: int, steps: int) -> float:
    """FLUX.2's published fit: log S is a line in the tokens at 10 steps, and another at 200."""
    at_10, at_200 = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
    return math.exp(at_200 if tokens > 4300 else at_10 + (at_200 - at_10) * (steps - 10) / 190)
