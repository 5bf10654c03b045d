"""FLUX.1 and FLUX.2 klein: joint attention over tokens with rotary positions."""

import math
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.codec import PatchVae, Vae
from latentgate_models.image.defaults import Defaults
from latentgate_models.image.families.base import Condition, FlowFamily, square
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Reader
from latentgate_models.image.schedules import read_flow
from latentgate_models.image.sizes import Sizes

NATIVE = 128  # VAE latents a side; no file of these checkpoints states it
QWEN_LAYERS = (9, 18, 27)  # whose outputs, side by side, are klein's text tokens


class Flux1(FlowFamily):
    def __init__(self, parts: Parts) -> None:
        self.network = parts.network("transformer", diffusers.FluxTransformer2DModel)
        dev = self.network.config.guidance_embeds  # otherwise it is schnell
        super().__init__(
            parts, Defaults(28, 3.5, None, 512) if dev else Defaults(4, 1.0, None, 256)
        )
        self.guidance = "embedded" if dev else "none"
        self.codec = Vae(parts.network("vae", diffusers.AutoencoderKL), shifted=True)
        self.readers = (
            Reader(parts, "", transformers.CLIPTextModel),
            Reader(parts, "_2", transformers.T5EncoderModel, self.defaults.max_sequence_length),
        )
        self.sizes = Sizes(square(NATIVE * self.codec.factor), 2 * self.codec.factor)
        flow = read_flow(parts.scheduler(), self.tokens(self.sizes.native))
        self.schedule = replace(flow, last=None)

    def encode(self, prompt: str) -> Condition:
        clip, t5 = self.readers
        return t5.read(prompt).last_hidden_state, clip.read(prompt).pooler_output

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        words, pooled = condition
        velocity = _over_patches(
            self.network,
            F.pixel_unshuffle(x, 2),
            time,
            encoder_hidden_states=words,
            txt_ids=torch.zeros(words.shape[1], 3, device=x.device),
            pooled_projections=pooled,
            guidance=scale if self.guidance == "embedded" else None,
        )
        return F.pixel_shuffle(velocity, 2)


class Flux2Klein(FlowFamily):
    edits_by_reference = True

    def __init__(self, parts: Parts) -> None:
        distilled = parts.index.get("is_distilled", False)
        super().__init__(parts, Defaults(*(4, 1.0) if distilled else (50, 4.0), None, 512))
        self.guidance = "none" if distilled else "classifier-free"
        self.network = parts.network("transformer", diffusers.Flux2Transformer2DModel)
        self.codec = PatchVae(parts.network("vae", diffusers.AutoencoderKLFlux2))
        length = self.defaults.max_sequence_length
        self.readers = (Reader(parts, "", transformers.Qwen3Model, length, _as_chat),)
        self.sizes = Sizes(square(NATIVE * self.codec.factor // 2), self.codec.factor)
        config = parts.scheduler()
        flow = read_flow(config, self.tokens(self.sizes.native))
        shift = _fitted_shift if config.get("use_dynamic_shifting") else flow.shift
        self.schedule = replace(flow, shift=shift, last=None)

    def encode(self, prompt: str) -> Condition:
        (qwen,) = self.readers
        tokens = qwen.tokens(prompt)
        layers = qwen.network(
            tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        return (torch.cat([layers[i] for i in QWEN_LAYERS], -1),)  # [1, length, 3 * width]

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        (words,) = condition
        places = F.pad(torch.arange(words.shape[1], device=x.device)[:, None], (3, 0))
        return _over_patches(self.network, x, time, encoder_hidden_states=words, txt_ids=places)


def _over_patches(network: Any, x: Tensor, time: Tensor, txt_ids: Tensor, **inputs: Any) -> Tensor:
    """Runs `network` on the grid `x`, [batch, channels, rows, columns], as a row of tokens."""
    grid = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in x.shape[2:]))
    img_ids = F.pad(grid, (1, txt_ids.shape[1] - 3)).to(txt_ids)  # [patches, axes]: 0, row, column
    tokens = network(
        x.flatten(2).mT, timestep=time / 1000, img_ids=img_ids, txt_ids=txt_ids, **inputs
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
