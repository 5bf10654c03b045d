"""What the engine needs of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from latentgate_models.ops import Ops, Span


class Model(Protocol):
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        """Copy pages (from, to), then compute the spans: [outputs, vocabulary] logits, in order.

        Spans of one adapter are adjacent. The result is valid until the next call.
        """


@dataclass(frozen=True)
class Limits:
    """The operator's settings."""

    cache_bytes: int | None = None
    context_length: int | None = None
    max_sequences: int | None = None
    step_tokens: int | None = None

    def on(self, ops: Ops) -> "Limits":
        return Limits(
            self.cache_bytes or 2 << 30,
            self.context_length,
            self.max_sequences or 64,
            self.step_tokens or 256,
        )


class PagedCache:
    """The KV cache's memory: `layers[layer]` is what `Ops.attention` takes."""

    def __init__(self, ops: Ops, layers: int, count: int, kv_heads: int, head_dim: int) -> None:
        self._memory = ops.pages(layers, count, kv_heads, head_dim)
        self.layers = self._memory.unbind()

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            if source != target:
                self._memory[:, target] = self._memory[:, source]


def page_bytes(ops: Ops, layers: int, kv_heads: int, head_dim: int) -> int:
    return ops.pages(layers, 1, kv_heads, head_dim).nbytes
