"""Noise-predicting DiTs: the original, told a class through adaLN, and PixArt's cross-attention."""

import difflib

import diffusers
import torch
import transformers
from torch import Tensor

from latentgate_models.contract import RequestError
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, Family, square
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder, TruncatedPrompt
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.vae.encode_decode import Vae


class ClassDit(Family):
    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(50, 4.0))
        self.network = components.network("transformer", diffusers.DiTTransformer2DModel)
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL))
        self.sizes = Sizes(square(self.network.config.sample_size * self.autoencoder.factor))
        self.schedule = self.read_schedule(components)
        self._count = self.network.config.num_embeds_ada_norm
        self._classes = {str(number): number for number in range(self._count)}
        for number, names in (components.index.get("id2label") or {}).items():
            self._classes |= {_plain(name): int(number) for name in names.split(",")}

    def encode(self, prompt: str) -> Condition:
        if (name := _plain(prompt)) not in self._classes:
            close = difflib.get_close_matches(name[:100], self._classes, cutoff=0.5)
            raise RequestError(
                f"This model draws classes: give a class's name, or a number from 0 to "
                f"{self._count - 1}." + (f" Close names: {', '.join(close)}." if close else ""),
                "prompt",
            )
        return (torch.tensor([self._classes[name]], device=self.device),)

    def unconditional(self) -> Condition:
        return (torch.tensor([self._count], device=self.device),)

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        return _mean(self.network(x, timestep, *condition).sample, x)


class PixArt(Family):
    def __init__(self, components: Components) -> None:
        length = 300 if "Sigma" in components.index["_class_name"] else 120
        super().__init__(components, Defaults(20, 4.5, max_sequence_length=length))
        self.network = components.network("transformer", diffusers.PixArtTransformer2DModel)
        self.autoencoder = Vae(components.network("vae", diffusers.AutoencoderKL))
        t5 = transformers.T5EncoderModel
        self.text_encoders = (TextEncoder(components, "", t5, self.defaults.max_sequence_length),)
        config, factor = self.network.config, self.autoencoder.factor
        self.sizes = Sizes(square(config.sample_size * factor), config.patch_size * factor)
        self.schedule = self.read_schedule(components)

    def truncate(self, prompt: str, in_chunks: bool = False) -> TruncatedPrompt:
        return super().truncate(prompt.lower().strip())  # as its captions were

    def encode(self, prompt: str) -> Condition:
        (t5,) = self.text_encoders
        tokens = t5.tokenize(prompt)
        return t5.network(tokens.input_ids, tokens.attention_mask)[0], tokens.attention_mask

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, mask = condition
        height, width = (side * self.autoencoder.factor for side in x.shape[2:])
        shape = {  # read only by checkpoints that were trained with them
            "resolution": x.new_tensor([height, width]).expand(len(x), 2),
            "aspect_ratio": x.new_full((len(x), 1), height / width),
        }
        output = self.network(x, prompt_embeds, timestep, shape, encoder_attention_mask=mask).sample
        return _mean(output, x)


def _mean(output: Tensor, x: Tensor) -> Tensor:
    """These networks also predict a variance, in further channels, which no sampler here uses."""
    return output[:, : x.shape[1]]


def _plain(name: str) -> str:
    """A class's name without the case, spacing, article and full stop that people add."""
    words = name.casefold().replace("_", " ").strip(". \n").split()
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)
