"""Stable Diffusion 3 and 3.5: a joint-attention DiT, two CLIPs and, where present, T5."""

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.mmdit import Mmdit
from latentgate_models.image.families.text_encoder import TextEncoder, side_by_side
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import read_flow
from latentgate_models.image.vae.encode_decode import Vae

# Up to this many pixels a side, torch's threads save the encoders and the VAE less time than they
# take from the kernels' threads.
TINY = 64


class Sd3(FlowFamily):
    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(28, 7.0, max_sequence_length=256))
        self.network = components.network("transformer", diffusers.SD3Transformer2DModel)
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL), shifted=True)
        clip = transformers.CLIPTextModelWithProjection
        first = TextEncoder(components, "", clip)
        # One model may fill both slots, as in `demo`. Then it runs once.
        shared = (
            not components.adapted
            and components.native
            and all(components.same(n, f"{n}_2") for n in ("text_encoder", "tokenizer"))
        )
        self.text_encoders = (first, first if shared else TextEncoder(components, "_2", clip))
        if components.has("text_encoder_3"):
            length = self.defaults.max_sequence_length
            self.text_encoders += (
                TextEncoder(components, "_3", transformers.T5EncoderModel, length),
            )
        self.chunked = len(self.text_encoders) == 2
        config = self.network.config
        self._width = config.joint_attention_dim
        patch = self.autoencoder.factor * config.patch_size
        native = square(config.sample_size * self.autoencoder.factor)
        self.sizes = Sizes(native, patch, longest=config.pos_embed_max_size * patch)
        self.schedule = read_flow(components.scheduler(), self.tokens(native))
        if components.native and config.qk_norm in (None, "rms_norm"):
            self.network = Mmdit(self.network, torch.get_num_threads(), components.precision)
            if native[0] <= TINY:
                torch.set_num_threads(1)

    def encode(self, prompt: str) -> Condition:
        outputs = {
            each: each.encode_chunks(prompt, self.chunked) for each in {*self.text_encoders[:2]}
        }
        states, clips = zip(*(outputs[each] for each in self.text_encoders[:2]), strict=True)
        prompt_embeds = side_by_side(states)
        prompt_embeds = F.pad(prompt_embeds, (0, self._width - prompt_embeds.shape[-1]))
        if self.chunked:  # training dropped T5 by zeroing its tokens, not by leaving them out
            t5 = prompt_embeds.new_zeros(1, self.defaults.max_sequence_length, self._width)
        else:
            t5 = self.text_encoders[2].encode(prompt).last_hidden_state
        pooled = torch.cat([clip.text_embeds[:1] for clip in clips], -1)
        return torch.cat([prompt_embeds, t5], 1), pooled

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, pooled = condition
        return self.network(x, prompt_embeds, pooled, timestep)[0]
