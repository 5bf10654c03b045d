"""Classifier guidance: the gradient of CLIP's score for the denoised image."""

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.components import Components
from latentgate_models.image.families.text_encoder import TextEncoder
from latentgate_models.image.sampling.prediction import NoiseLevel, Prediction
from latentgate_models.image.vae.encode_decode import Autoencoder
from latentgate_models.loader.pipeline_files import TOWER

LOGIT_SCALE = 100.0  # CLIP's own: log p(prompt | image) is this times a cosine, plus a constant


class ClipGuidance:
    def __init__(
        self, components: Components, text_encoder: TextEncoder, autoencoder: Autoencoder
    ) -> None:
        self._tower = components.network(TOWER, transformers.CLIPVisionModelWithProjection)
        self._text_encoder, self._autoencoder = text_encoder, autoencoder

    def target(self, prompt: str) -> Tensor:
        return self._text_encoder.encode(prompt).text_embeds[0].float()  # [width]

    def gradients(self, denoised: Tensor, targets: Tensor) -> Tensor:
        """∇ log p(prompt | image) with respect to each row of `denoised`."""
        with torch.inference_mode(False), torch.enable_grad():
            denoised = denoised.clone().requires_grad_()
            side = self._tower.config.image_size
            pixels = F.interpolate(
                self._autoencoder.decode(denoised), side, mode="bilinear", antialias=True
            )
            embeds = self._tower(pixels.to(self._tower.dtype)).image_embeds.float()
            cosines = F.cosine_similarity(embeds, targets.clone())
            return torch.autograd.grad(LOGIT_SCALE * cosines.sum(), denoised)[0]


def apply_guidance(prediction: Prediction, gradient: Tensor, level: NoiseLevel) -> Prediction:
    """noise − σ·∇ₓ log p, given the gradient with respect to the denoised image.

    The chain rule needs ∂denoised/∂x. It is taken as α / (α² + σ²), which is exact for latents of
    unit variance and saves a backward pass through the network.
    """
    α, σ = level.alpha, level.sigma
    push = σ / (α**2 + σ**2) * gradient
    return Prediction(prediction.denoised + σ * push, prediction.noise - α * push)
