"""What the engine needs of a network, and how much memory that network may use."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops, Span

logger = logging.getLogger(__name__)


class Model(Protocol):
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        """Copy pages (from, to), then compute the spans: [outputs, vocabulary] logits, in order.

        Spans of one adapter are adjacent. The result is valid until the next call.
        """


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class PagedCache:
    """The KV cache's memory: `layers[layer]` is what `Ops.attention` takes."""

    def __init__(self, ops: Ops, shape: CacheShape, pages: int) -> None:
        self.memory = ops.pages(shape.layers, pages, shape.kv_heads, shape.head_dim)
        self.layers = self.memory.unbind()

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            if source != target:
                self.memory[:, target] = self.memory[:, source]


@dataclass(frozen=True)
class Limits:
    """The operator's settings."""

    cache_bytes: int | None = None
    context_length: int | None = None
    max_sequences: int = 64
    step_tokens: int = 256

    @classmethod
    def usual(cls, ops: Ops) -> Self:
        """A GPU needs far larger steps than a CPU to be busy."""
        return cls(max_sequences=256, step_tokens=4096) if ops.device.type == "cuda" else cls()

    def context(self, trained: int) -> int:
        if (self.context_length or 0) > trained:
            raise LoadError(f"--context-length is over the model's own, {trained}")
        return self.context_length or trained

    def cache(self, ops: Ops, trained: int, *shapes: CacheShape) -> tuple[int, int]:
        """How many pages each of `shapes` gets, and the context length that they allow."""
        size, wanted = ops.page_size, self.context(trained)
        page = sum(PagedCache(ops, shape, 1).memory.nbytes for shape in shapes)
        if self.cache_bytes:
            pages = self.cache_bytes // page
        else:
            pages = max(ops.cache_bytes() // page, -(-(self.context_length or 8192) // size))
        pages = min(pages, -(-wanted // size) * self.max_sequences)
        if pages * size < (self.context_length or 2):
            raise LoadError(f"the KV cache holds only {pages * size} tokens: raise --kv-cache-mb")
        if pages * size < wanted:
            logger.warning(
                "the context is %d tokens of %d; see --kv-cache-mb", pages * size, wanted
            )
        return pages, min(wanted, pages * size)
