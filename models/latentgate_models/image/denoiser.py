"""The contract between networks and samplers: x = α·clean + σ·noise, at some level."""

from dataclasses import dataclass
from typing import Literal, Self, assert_never

from torch import Tensor

Prediction = Literal["noise", "score", "v", "velocity", "clean"]


@dataclass(frozen=True, slots=True)
class Level:
    alpha: float
    sigma: float
    time: float  # what the network is told


CLEAN = Level(1.0, 0.0, 0.0)


@dataclass(frozen=True, slots=True)
class Estimate:
    """The two parts of a noisy x, as a network sees them."""

    clean: Tensor
    noise: Tensor

    @classmethod
    def of(cls, kind: Prediction, output: Tensor, x: Tensor, level: Level) -> Self:
        """The one place where one kind of prediction becomes another."""
        α, σ = level.alpha, level.sigma
        match kind:
            case "noise":
                return cls(x.sub(output, alpha=σ) / α, output)
            case "score":
                return cls.of("noise", -σ * output, x, level)
            case "clean":
                return cls(output, x.sub(output, alpha=α) / σ)
            case "v":  # α·noise − σ·clean
                norm = α**2 + σ**2
                return cls((α * x - σ * output) / norm, (σ * x + α * output) / norm)
            case "velocity":  # noise − clean
                clean = x.sub(output, alpha=σ) / (α + σ)
                return cls(clean, clean + output)
        assert_never(kind)

    def at(self, level: Level) -> Tensor:
        """The same two parts, mixed for another level."""
        return (level.alpha * self.clean).add_(self.noise, alpha=level.sigma)
