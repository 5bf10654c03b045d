"""Image-to-image and inpainting, for any family and any sampler."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.codec import Codec
from latentgate_models.image.denoiser import Estimate, Level


@dataclass(frozen=True)
class Edit:
    pixels: Tensor  # [3, height, width]
    latents: Tensor  # [channels, rows, columns]
    repaint: Tensor | None  # [1, height, width] in [0, 1]; None repaints everything
    free: Tensor | None  # [1, rows, columns]: latents with any pixel to repaint

    @classmethod
    def of(cls, codec: Codec, pixels: Tensor, repaint: Tensor | None) -> Self:
        free = None if repaint is None else F.max_pool2d(repaint, codec.factor) > 0
        return cls(pixels, codec.encode(pixels[None])[0], repaint, free)

    def hold(self, estimate: Estimate, x: Tensor, level: Level) -> Estimate:
        """Outside the mask the clean image is known, so it replaces the network's estimate."""
        if self.free is None:
            return estimate
        known = Estimate.of("clean", self.latents, x, level)
        return Estimate(
            estimate.clean.where(self.free, known.clean),
            estimate.noise.where(self.free, known.noise),
        )

    def paste(self, pixels: Tensor) -> Tensor:
        """A VAE changes every pixel a little, so those outside the mask are put back."""
        return pixels if self.repaint is None else self.pixels.lerp(pixels, self.repaint)
