"""What the engine needs from a family."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latentgate_models.contract.image import Size
from latentgate_models.image.components import Components
from latentgate_models.image.families.defaults import Defaults, read_defaults
from latentgate_models.image.families.text_encoder import TextEncoder, TruncatedPrompt
from latentgate_models.image.io.files import to_pixels
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import Schedule, read_diffusion, read_flow
from latentgate_models.image.vae.encode_decode import Autoencoder

# A family's own tensors for one prompt, each [1, ...]. A batch joins them along the first axis.
Condition = tuple[Tensor, ...]

CHUNKED_TOKENS = 2048  # the longest prompt that is read in chunks


@dataclass(frozen=True)
class Reference:
    """An upload that an instruction refers to, at the sizes that the model reads it."""

    image: Image.Image
    for_encoder: Image.Image | None = None


class Family(ABC):
    network: Any
    autoencoder: Autoencoder
    schedule: Schedule
    sizes: Sizes
    text_encoders: tuple[TextEncoder, ...] = ()
    # A second pass, an input of the network, or nothing.
    guidance: Literal["classifier-free", "embedded", "none"] = "classifier-free"
    unguided_scale = 1.0  # the `guidance_scale` at which the second pass has no weight
    empty_prompt = ""  # stands in for a negative prompt
    chunked = False  # its encoders are CLIPs, which read a long prompt in chunks
    padded = 0  # how many of a condition's first tensors follow the prompt's length, on axis 1
    references = range(1)  # how many it takes. Their latents end the condition
    sizing_reference = 0  # the one whose size an edit gets

    def __init__(self, components: Components, family_defaults: Defaults | None = None) -> None:
        self.defaults = read_defaults(components, family_defaults or Defaults())
        self.device, self.dtype = components.device, components.dtype

    @classmethod
    def check(cls, components: Components) -> None:
        """Refuses what the configs alone rule out. The weights may not be there yet."""
        cls.read_schedule(components)

    @classmethod
    def read_schedule(cls, components: Components) -> Schedule:
        return read_diffusion(components.scheduler())

    @abstractmethod
    def encode(self, prompt: str) -> Condition: ...

    @abstractmethod
    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        """The model's output, shaped like `x`. `timestep` and the guidance `scale` are [batch]."""

    def unconditional(self) -> Condition:
        """Classifier-free guidance's second input, where there is no negative prompt."""
        return self.encode(self.empty_prompt)

    def guides(self, scale: float) -> bool:
        return self.guidance == "classifier-free" and scale > self.unguided_scale

    def guide(self, cond: Tensor, uncond: Tensor, scale: Tensor) -> Tensor:
        """Classifier-free guidance. `scale` is [batch, 1, 1, 1]."""
        return uncond.lerp(cond, scale + (1 - self.unguided_scale))

    def truncate(self, prompt: str, in_chunks: bool = False) -> TruncatedPrompt:
        """How much of `prompt` the encoder with the most room reads."""
        if not self.text_encoders:
            return TruncatedPrompt(0, 0, prompt)
        encoder = max(self.text_encoders, key=lambda each: each.length)
        return encoder.truncate(prompt, CHUNKED_TOKENS if in_chunks and self.chunked else None)

    def align(self, condition: Condition, uncond: Condition) -> tuple[Condition, Condition]:
        """Gives the two passes of guidance as many chunks each, by adding empty ones."""
        length = max(condition[0].shape[1], uncond[0].shape[1]) if self.chunked else 0
        return self._lengthened(condition, length), self._lengthened(uncond, length)

    def chunk_pixels(self, tokens: int) -> int:
        """What a prompt's chunks beyond the first add to a pass, as the area of as many patches."""
        if not self.chunked:
            return 0
        return max(tokens - self.text_encoders[0].length, 0) * self.sizes.multiple**2

    def _lengthened(self, condition: Condition, length: int) -> Condition:
        if not length or (missing := length - condition[0].shape[1]) == 0:
            return condition
        prompt_embeds, chunk = condition[0], self.text_encoders[0].length
        empty = self.encode("")[0] if prompt_embeds.any() else prompt_embeds  # zeros stay zeros
        filling = empty[:, :chunk].repeat(1, missing // chunk, 1)
        return torch.cat([prompt_embeds, filling], 1), *condition[1:]

    def batch_key(self, condition: Condition) -> Hashable:
        """Conditions with one key can be joined."""
        return tuple(part.shape for part in condition[self.padded :])

    def join(self, conditions: Sequence[Condition]) -> Condition:
        """What `predict` takes. It runs just before, with the same adapters."""
        return tuple(
            pad_sequence([part[0] for part in parts], True) if i < self.padded else torch.cat(parts)
            for i, parts in enumerate(zip(*conditions, strict=True))
        )

    def reference(self, image: Image.Image) -> Reference:
        return Reference(image)

    def encode_edit(self, prompt: str, references: Sequence[Reference]) -> Condition:
        """An instruction's condition, up to the latents of its references."""
        return self.encode(prompt)

    def reference_latents(self, references: Sequence[Reference]) -> Condition:
        images = (to_pixels(each.image)[None].to(self.device) for each in references)
        return tuple(self.autoencoder.encode(pixels).to(self.dtype) for pixels in images)

    def tokens(self, size: Size) -> int:
        """Patches in an image of this size."""
        side = self.sizes.multiple or self.autoencoder.factor
        return size[0] * size[1] // side**2


class FlowFamily(Family):
    """Its schedule depends on the size that the network was trained at."""

    @classmethod
    def check(cls, components: Components) -> None:
        read_flow(components.scheduler())


def unpadded(prompt_embeds: Tensor, mask: Tensor) -> list[Tensor]:
    return [each[:n] for each, n in zip(prompt_embeds, mask.sum(1).tolist(), strict=True)]


def square(side: int) -> Size:
    return side, side
