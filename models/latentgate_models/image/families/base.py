"""What the engine needs from a family."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import msgspec
from torch import Tensor

from latentgate_models.image.codec import Codec
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Fit, Reader
from latentgate_models.image.schedules import Schedule
from latentgate_models.image.sizes import Size, Sizes

# A family's own tensors for one prompt, each [1, ...]. A batch joins them along the first axis.
Condition = tuple[Tensor, ...]


class Defaults(msgspec.Struct, frozen=True):
    """A family's usual settings. A checkpoint's generation_config.json overrides them."""

    num_inference_steps: int
    guidance_scale: float = 1.0
    sampler: str | None = None  # None follows the checkpoint's scheduler
    max_sequence_length: int = 0  # tokens read by a T5 or Qwen encoder


class Family(ABC):
    network: Any
    codec: Codec
    schedule: Schedule
    sizes: Sizes
    readers: tuple[Reader, ...] = ()
    # A second pass, an input of the network, or nothing.
    guidance: Literal["classifier-free", "embedded", "none"] = "classifier-free"

    def __init__(self, parts: Parts, usual: Defaults) -> None:
        chosen = msgspec.structs.asdict(usual) | parts.generation_config()
        self.defaults = msgspec.convert(chosen, Defaults)
        self.device, self.dtype = parts.device, parts.dtype

    @abstractmethod
    def encode(self, prompt: str) -> Condition: ...

    @abstractmethod
    def predict(self, x: Tensor, time: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        """The network's output, shaped like `x`. `time` and the guidance `scale` are [batch]."""

    def unprompted(self) -> Condition:
        """What classifier-free guidance pushes away from when there is no negative prompt."""
        return self.encode("")

    def fit(self, prompt: str) -> Fit:
        """How much of `prompt` the encoder with the most room reads."""
        if not self.readers:
            return Fit(0, 0, prompt)
        return max(self.readers, key=lambda reader: reader.length).fit(prompt)

    def tokens(self, size: Size) -> int:
        """Patches in an image of this size."""
        side = self.sizes.multiple or self.codec.factor
        return size[0] * size[1] // side**2


def square(side: int) -> Size:
    return side, side
