"""Z-Image: one stream of text and image tokens, with Qwen3 as the encoder."""

from dataclasses import replace
from functools import partial

import diffusers
import torch
import transformers
from torch import Tensor

from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder, as_chat
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import read_flow
from latentgate_models.image.vae.encode_decode import Vae

NATIVE = 1024  # pixels a side


class ZImage(FlowFamily):
    padded = 2
    unguided_scale = 0.0

    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(50, 5.0, None, 512))
        self.network = components.network("transformer", diffusers.ZImageTransformer2DModel)
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL), shifted=True)
        length, template = self.defaults.max_sequence_length, partial(as_chat, thinking=True)
        self.text_encoders = (
            TextEncoder(components, "", transformers.Qwen3Model, length, template),
        )
        patch, positions = 2 * self.autoencoder.factor, min(self.network.config.axes_lens[1:])
        self.sizes = Sizes(square(min(NATIVE, positions * patch)), patch, positions * patch)
        flow = read_flow(components.scheduler())
        self.schedule = replace(flow, last=None)

    def encode(self, prompt: str) -> Condition:
        (qwen,) = self.text_encoders
        tokens = qwen.tokenize(prompt, padding=False)  # it is causal, so padding changes nothing
        outputs = qwen.network(tokens.input_ids, output_hidden_states=True, use_cache=False)
        return outputs.hidden_states[-2], tokens.attention_mask

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, mask = condition
        prompts = [each[:n] for each, n in zip(prompt_embeds, mask.sum(1).tolist(), strict=True)]
        # Its time runs from noise to the image, the other way from the schedule's.
        outputs = self.network(list(x[:, :, None]), 1 - timestep / 1000, prompts).sample
        return -torch.stack(outputs)[:, :, 0]
