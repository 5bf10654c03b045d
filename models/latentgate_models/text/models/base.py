"""What a runner needs of a network."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from latentgate_models.ops import Span


class Model(Protocol):
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        """Copy blocks (from, to), then compute the spans: [outputs, vocabulary] logits, in order.

        Spans of one adapter are adjacent. The result is valid until the next call.
        """
