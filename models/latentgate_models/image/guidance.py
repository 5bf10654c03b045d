"""Classifier guidance: CLIP judges the predicted clean image, and its gradient steers."""

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.codec import Codec
from latentgate_models.image.denoiser import Estimate, Level
from latentgate_models.image.parts import Parts
from latentgate_models.image.reader import Reader

TOWER = "image_tower"  # the folder of a CLIP image tower that takes pixels in [-1, 1]
LOGIT_SCALE = 100.0  # CLIP's own: log p(prompt | image) is this times a cosine, plus a constant


class ClipGuide:
    def __init__(self, parts: Parts, reader: Reader, codec: Codec) -> None:
        self._tower = parts.network(TOWER, transformers.CLIPVisionModelWithProjection)
        self._reader, self._codec = reader, codec

    def target(self, prompt: str) -> Tensor:
        return self._reader.read(prompt).text_embeds[0].float()  # [width]

    def gradients(self, clean: Tensor, targets: Tensor) -> Tensor:
        """∇ log p(prompt | image) with respect to each row of `clean`."""
        with torch.inference_mode(False), torch.enable_grad():
            clean = clean.clone().requires_grad_()
            side = self._tower.config.image_size
            pixels = F.interpolate(self._codec.decode(clean), side, mode="bilinear", antialias=True)
            embeds = self._tower(pixels.to(self._tower.dtype)).image_embeds.float()
            cosines = F.cosine_similarity(embeds, targets.clone())
            return torch.autograd.grad(LOGIT_SCALE * cosines.sum(), clean)[0]


def steer(estimate: Estimate, gradient: Tensor, level: Level) -> Estimate:
    """noise − σ·∇ₓ log p, given the gradient with respect to the clean estimate.

    The chain rule needs ∂clean/∂x. It is taken as α / (α² + σ²), which is exact for latents of unit
    variance and saves a backward pass through the network.
    """
    α, σ = level.alpha, level.sigma
    push = σ / (α**2 + σ**2) * gradient
    return Estimate(estimate.clean + σ * push, estimate.noise - α * push)
