"""Gaussian noise as a pure function of (seed, draw): no image depends on its neighbours."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def initial_noise(seed: int, shape: Sequence[int]) -> Tensor:
    """Where an image starts. diffusers starts there too, given a CPU generator with this seed."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))


def step_noise(seed: int, draw: int, like: Tensor) -> Tensor:
    """What a stochastic sampler adds after its `draw`-th model evaluation."""
    generator = np.random.Generator(np.random.Philox(key=seed << 64 | draw))
    return torch.from_numpy(generator.standard_normal(like.shape, np.float32)).to(like)
