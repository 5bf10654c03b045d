"""What the engine needs from a family."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from torch import Tensor

from latentgate_models.contract.image import Size
from latentgate_models.image.components import Components
from latentgate_models.image.families.defaults import Defaults, read_defaults
from latentgate_models.image.families.text_encoder import TextEncoder, TruncatedPrompt
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import Schedule, read_diffusion, read_flow
from latentgate_models.image.vae.encode_decode import Autoencoder

# A family's own tensors for one prompt, each [1, ...]. A batch joins them along the first axis.
Condition = tuple[Tensor, ...]


class Family(ABC):
    network: Any
    autoencoder: Autoencoder
    schedule: Schedule
    sizes: Sizes
    text_encoders: tuple[TextEncoder, ...] = ()
    # A second pass, an input of the network, or nothing.
    guidance: Literal["classifier-free", "embedded", "none"] = "classifier-free"
    edits_by_reference = (
        False  # its users write instructions, which noising an upload cannot follow
    )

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
        return self.encode("")

    def truncate(self, prompt: str) -> TruncatedPrompt:
        """How much of `prompt` the encoder with the most room reads."""
        if not self.text_encoders:
            return TruncatedPrompt(0, 0, prompt)
        return max(self.text_encoders, key=lambda text_encoder: text_encoder.length).truncate(
            prompt
        )

    def tokens(self, size: Size) -> int:
        """Patches in an image of this size."""
        side = self.sizes.multiple or self.autoencoder.factor
        return size[0] * size[1] // side**2


class FlowFamily(Family):
    """Its schedule depends on the size that the network was trained at."""

    @classmethod
    def check(cls, components: Components) -> None:
        read_flow(components.scheduler(), native_tokens=1)


def square(side: int) -> Size:
    return side, side
