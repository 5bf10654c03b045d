"""What the fused transformers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentgate_models.ops.cpu.ragged import Projections, RaggedOps

# Of the passes that run together. More would leave the cache, and take fresh pages for each layer.
ACTIVATIONS = 1 << 20


class Stream(NamedTuple):
    """The image's or the text's tokens of all passes."""

    x: Tensor  # [rows, width]
    owners: Tensor  # [rows], each one's row of a modulation
    rope: Tensor  # [rows, head_dim / 2], complex


class FusedTransformer(ABC):
    def __init__(self, network: Any, width: int) -> None:
        self._network, self._width = network, width
        self._ops = RaggedOps(torch.get_num_threads())

    def __call__(
        self,
        patches: Tensor,
        time: Tensor,
        prompts: Sequence[Tensor],
        grids: Sequence[Sequence[int]],
    ) -> Tensor:
        """The output for `patches`, [passes, tokens, channels].

        Each prompt is [tokens, channels]. `grids` are the rows and columns of the patches' images.
        """
        tokens = len(patches) * patches.shape[1] + sum(map(len, prompts))
        step = max(len(patches) * ACTIVATIONS // (tokens * self._width), 1)
        parts = [slice(i, i + step) for i in range(0, len(patches), step)]
        return torch.cat([self._forward(patches[i], time[i], prompts[i], grids) for i in parts])

    @abstractmethod
    def _forward(
        self,
        patches: Tensor,
        time: Tensor,
        prompts: Sequence[Tensor],
        grids: Sequence[Sequence[int]],
    ) -> Tensor: ...


def owners(lengths: Sequence[int]) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32))


def project(x: Tensor, linears: Sequence[Any], norms: Sequence[Any], rope: Tensor) -> Projections:
    weights = torch.stack([norm.weight for norm in norms])
    return Projections([linear(x) for linear in linears], weights, norms[0].eps, rope)
