"""The contract between networks and samplers: x = α·denoised + σ·noise, at some noise level."""

from dataclasses import dataclass
from typing import Literal, Self, assert_never

from torch import Tensor

PredictionType = Literal["noise", "score", "v", "velocity", "denoised"]


@dataclass(frozen=True, slots=True)
class NoiseLevel:
    alpha: float
    sigma: float
    timestep: float  # the model's timestep input


NOISE_FREE = NoiseLevel(1.0, 0.0, 0.0)


@dataclass(frozen=True, slots=True)
class Prediction:
    """The two terms of a noisy x, as a model predicts them."""

    denoised: Tensor
    noise: Tensor

    @classmethod
    def of(
        cls, prediction_type: PredictionType, output: Tensor, x: Tensor, level: NoiseLevel
    ) -> Self:
        """The one place where one kind of prediction becomes another."""
        α, σ = level.alpha, level.sigma
        match prediction_type:
            case "noise":
                return cls(x.sub(output, alpha=σ) / α, output)
            case "score":
                return cls.of("noise", -σ * output, x, level)
            case "denoised":
                return cls(output, x.sub(output, alpha=α) / σ)
            case "v":  # α·noise − σ·denoised
                norm = α**2 + σ**2
                return cls((α * x - σ * output) / norm, (σ * x + α * output) / norm)
            case "velocity":  # noise − denoised
                denoised = x.sub(output, alpha=σ) / (α + σ)
                return cls(denoised, denoised + output)
        assert_never(prediction_type)

    def at(self, level: NoiseLevel) -> Tensor:
        """The same two terms, mixed for another level."""
        return (level.alpha * self.denoised).add_(self.noise, alpha=level.sigma)
