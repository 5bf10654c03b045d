"""Gaussian noise. Each image has a generator of its own, so none depends on its neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor


def image_seed(job_seed: int, index: int) -> int:
    return (job_seed + index) % 2**63


def seeded(seed: int) -> torch.Generator:
    """On the CPU whatever the device. Given such a one, diffusers draws the same noise."""
    return torch.Generator().manual_seed(seed)


def draw_noise(generator: torch.Generator, shape: Sequence[int]) -> Tensor:
    return torch.randn(tuple(shape), generator=generator)
