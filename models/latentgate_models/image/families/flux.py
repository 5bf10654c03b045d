"""FLUX.1 and FLUX.2 klein: joint attention over tokens with rotary positions."""

import math
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import read_flow
from latentgate_models.image.vae.encode_decode import PatchVae, Vae

NATIVE = 128  # VAE latents a side; no file of these checkpoints states it
QWEN_LAYERS = (9, 18, 27)  # whose outputs, side by side, are klein's text tokens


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
        prompt_embeds, pooled = condition
        velocity = _over_patches(
            self.network,
            F.pixel_unshuffle(x, 2),
            timestep,
            encoder_hidden_states=prompt_embeds,
            txt_ids=torch.zeros(prompt_embeds.shape[1], 3, device=x.device),
            pooled_projections=pooled,
            guidance=scale if self.guidance == "embedded" else None,
        )
        return F.pixel_shuffle(velocity, 2)


class Flux2Klein(FlowFamily):
    edits_by_reference = True

    def __init__(self, components: Components) -> None:
        distilled = components.index.get("is_distilled", False)
        super().__init__(components, Defaults(*(4, 1.0) if distilled else (50, 4.0), None, 512))
        self.guidance = "none" if distilled else "classifier-free"
        self.network = components.network("transformer", diffusers.Flux2Transformer2DModel)
        self.autoencoder = PatchVae(components.network("vae", diffusers.AutoencoderKLFlux2))
        length = self.defaults.max_sequence_length
        self.text_encoders = (
            TextEncoder(components, "", transformers.Qwen3Model, length, _as_chat),
        )
        self.sizes = Sizes(square(NATIVE * self.autoencoder.factor // 2), self.autoencoder.factor)
        config = components.scheduler()
        flow = read_flow(config, self.tokens(self.sizes.native))
        shift = _fitted_shift if config.get("use_dynamic_shifting") else flow.shift
        self.schedule = replace(flow, shift=shift, last=None)

    def encode(self, prompt: str) -> Condition:
        (qwen,) = self.text_encoders
        tokens = qwen.tokenize(prompt)
        layers = qwen.network(
            tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        return (torch.cat([layers[i] for i in QWEN_LAYERS], -1),)  # [1, length, 3 * width]

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        (prompt_embeds,) = condition
        positions = F.pad(torch.arange(prompt_embeds.shape[1], device=x.device)[:, None], (3, 0))
        return _over_patches(
            self.network, x, timestep, encoder_hidden_states=prompt_embeds, txt_ids=positions
        )


def _over_patches(
    network: Any, x: Tensor, timestep: Tensor, txt_ids: Tensor, **inputs: Any
) -> Tensor:
    """Runs `network` on the grid `x`, [batch, channels, rows, columns], as a row of tokens."""
    grid = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in x.shape[2:]))
    img_ids = F.pad(grid, (1, txt_ids.shape[1] - 3)).to(txt_ids)  # [patches, axes]: 0, row, column
    tokens = network(
        x.flatten(2).mT, timestep=timestep / 1000, img_ids=img_ids, txt_ids=txt_ids, **inputs
    ).sample
    return tokens.mT.reshape(x.shape)


def _as_chat(tokenizer: Any, prompt: str) -> str:
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )


def _fitted_shift(tokens: int, steps: int) -> float:
    """FLUX.2's published fit: log S is a line in the tokens at 10 steps, and another at 200."""
    at_10, at_200 = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
    return math.exp(at_200 if tokens > 4300 else at_10 + (at_200 - at_10) * (steps - 10) / 190)
