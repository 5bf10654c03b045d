"""Image-to-image and inpainting, for any family and any sampler."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.sampling.prediction import NoiseLevel, Prediction
from latentgate_models.image.vae.encode_decode import Autoencoder


@dataclass(frozen=True)
class Edit:
    pixels: Tensor  # [3, height, width]
    latents: Tensor  # [channels, rows, columns]
    repaint: Tensor | None  # [1, height, width] in [0, 1]; None repaints everything
    latent_mask: Tensor | None  # [1, rows, columns]: latents with any pixel to repaint

    @classmethod
    def of(cls, autoencoder: Autoencoder, pixels: Tensor, repaint: Tensor | None) -> Self:
        latent_mask = None if repaint is None else F.max_pool2d(repaint, autoencoder.factor) > 0
        return cls(pixels, autoencoder.encode(pixels[None])[0], repaint, latent_mask)

    def apply_mask(self, prediction: Prediction, x: Tensor, level: NoiseLevel) -> Prediction:
        """Outside the mask the clean image is known, so it replaces the model's prediction."""
        if self.latent_mask is None:
            return prediction
        known = Prediction.of("denoised", self.latents, x, level)
        return Prediction(
            prediction.denoised.where(self.latent_mask, known.denoised),
            prediction.noise.where(self.latent_mask, known.noise),
        )

    def paste(self, pixels: Tensor) -> Tensor:
        """A VAE changes every pixel a little, so those outside the mask are put back."""
        return pixels if self.repaint is None else self.pixels.lerp(pixels, self.repaint)
