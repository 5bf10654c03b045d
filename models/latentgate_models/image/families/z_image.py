"""Z-Image: one stream of text and image tokens, with Qwen3 as the encoder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import diffusers
import torch
import transformers
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, square, unpadded
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder, as_chat
from latentgate_models.image.fused.z_image import FusedZImage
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
        self._fused, self._refined = None, WeakIdKeyDictionary()
        if self.device.type == "cpu" and self.network.config.qk_norm:
            self._fused = FusedZImage(self.network, self.network.dim)

    def encode(self, prompt: str) -> Condition:
        (qwen,) = self.text_encoders
        tokens = qwen.tokenize(prompt, padding=False)  # it is causal, so padding changes nothing
        outputs = qwen.network(tokens.input_ids, output_hidden_states=True, use_cache=False)
        return outputs.hidden_states[-2], tokens.attention_mask

    def join(self, conditions: Sequence[Condition]) -> Condition:
        if not self._fused:
            return super().join(conditions)
        for prompt_embeds, _ in conditions:
            if prompt_embeds not in self._refined:
                text = self._fused.refine(prompt_embeds[0])[None]
                self._refined[prompt_embeds] = text, torch.ones(text.shape[:2], dtype=torch.bool)
        return super().join([self._refined[prompt_embeds] for prompt_embeds, _ in conditions])

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        # Its time runs from noise to the image, the other way from the schedule's.
        time, prompts = 1 - timestep / 1000, unpadded(*condition)
        if not self._fused:
            return -torch.stack(self.network(list(x[:, :, None]), time, prompts).sample)[:, :, 0]
        passes, channels, rows, columns = len(x), x.shape[1], x.shape[2] // 2, x.shape[3] // 2
        patches = x.reshape(passes, channels, rows, 2, columns, 2).permute(0, 2, 4, 3, 5, 1)
        output = self._fused(patches.flatten(3).flatten(1, 2), time, prompts, [(rows, columns)])
        return -output.view(patches.shape).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)
