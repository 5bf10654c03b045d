"""What the engine needs from a family."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from torch import Tensor

from latentgate_models.image.codec import Codec
from latentgate_models.image.defaults import Defaults, read_defaults
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Fit, Reader
from latentgate_models.image.schedules import Schedule, read_diffusion, read_flow
from latentgate_models.image.sizes import Size, Sizes

# A family's own tensors for one prompt, each [1, ...]. A batch joins them along the first axis.
Condition = tuple[Tensor, ...]


class Family(ABC):
    network: Any
    codec: Codec
    schedule: Schedule
    sizes: Sizes
    readers: tuple[Reader, ...] = ()
    # A second pass, an input of the network, or nothing.
    guidance: Literal["classifier-free", "embedded", "none"] = "classifier-free"
    edits_by_reference = (
        False  # its users write instructions, which noising an upload cannot follow
    )

    def __init__(self, parts: Parts, usual: Defaults | None = None) -> None:
        self.defaults = read_defaults(parts, usual or Defaults())
        self.device, self.dtype = parts.device, parts.dtype

    @classmethod
    def check(cls, parts: Parts) -> None:
        """Refuses what the configs alone rule out. The weights may not be there yet."""
        cls.read_schedule(parts)

    @classmethod
    def read_schedule(cls, parts: Parts) -> Schedule:
        return read_diffusion(parts.scheduler())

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


class FlowFamily(Family):
    """Its schedule depends on the size that the network was trained at."""

    @classmethod
    def check(cls, parts: Parts) -> None:
        read_flow(parts.scheduler(), native_tokens=1)


def square(side: int) -> Size:
    return side, side
