"""Stable Diffusion 3 and 3.5: a joint-attention DiT, two CLIPs and, where present, T5."""

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.codec import Vae
from latentgate_models.image.defaults import Defaults
from latentgate_models.image.families.base import Condition, FlowFamily, square
from latentgate_models.image.native.mmdit import Mmdit
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Reader
from latentgate_models.image.schedules import read_flow
from latentgate_models.image.sizes import Sizes

# Up to this many pixels a side, torch's threads save the encoders and the VAE less time than they
# take from the kernels' threads.
TINY = 64


class Sd3(FlowFamily):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Defaults(28, 7.0, max_sequence_length=256))
        self.network = parts.network("transformer", diffusers.SD3Transformer2DModel)
        self.codec = Vae(parts.network("vae", diffusers.AutoencoderKL), shifted=True)
        clip = transformers.CLIPTextModelWithProjection
        first = Reader(parts, "", clip)
        # One model may fill both slots, as in `demo`. Then it runs once.
        twins = parts.native and all(parts.same(n, f"{n}_2") for n in ("text_encoder", "tokenizer"))
        self.readers = (first, first if twins else Reader(parts, "_2", clip))
        if parts.has("text_encoder_3"):
            length = self.defaults.max_sequence_length
            self.readers += (Reader(parts, "_3", transformers.T5EncoderModel, length),)
        config = self.network.config
        self._width = config.joint_attention_dim
        patch = self.codec.factor * config.patch_size
        native = square(config.sample_size * self.codec.factor)
        self.sizes = Sizes(native, patch, longest=config.pos_embed_max_size * patch)
        self.schedule = read_flow(parts.scheduler(), self.tokens(native))
        if parts.native and config.qk_norm in (None, "rms_norm"):
            self.network = Mmdit(self.network, torch.get_num_threads())
            if native[0] <= TINY:
                torch.set_num_threads(1)

    def encode(self, prompt: str) -> Condition:
        read = {each: each.read(prompt, output_hidden_states=True) for each in {*self.readers[:2]}}
        clips = [read[each] for each in self.readers[:2]]
        words = torch.cat([clip.hidden_states[-2] for clip in clips], -1)
        words = F.pad(words, (0, self._width - words.shape[-1]))  # [1, 77, width]
        if len(self.readers) == 3:
            t5 = self.readers[2].read(prompt).last_hidden_state
        else:  # training dropped T5 by zeroing its tokens, not by leaving them out
            t5 = words.new_zeros(1, self.defaults.max_sequence_length, self._width)
        return torch.cat([words, t5], 1), torch.cat([clip.text_embeds for clip in clips], -1)

    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        words, pooled = condition
        return self.network(x, words, pooled, time)[0]
