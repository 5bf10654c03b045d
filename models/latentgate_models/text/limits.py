"""The operator's limits on a text model, and the size of the KV cache that follows from them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops
from latentgate_models.text.core.cache_spec import CacheSpec
from latentgate_models.text.models.kv_cache import KvCache

logger = logging.getLogger(__name__)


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

    def cache(self, ops: Ops, trained: int, specs: Sequence[CacheSpec]) -> tuple[int, int]:
        """How many blocks each layer of `specs` gets, and the context length that they allow."""
        size, wanted = ops.block_size, self.context(trained)
        block = KvCache(ops, specs, 1).nbytes
        if self.cache_bytes:
            blocks = self.cache_bytes // block
        else:
            blocks = max(ops.cache_bytes() // block, -(-(self.context_length or 8192) // size))
        blocks = min(blocks, -(-wanted // size) * self.max_sequences)
        if blocks * size < (self.context_length or 2):
            raise LoadError(f"the KV cache holds only {blocks * size} tokens: raise --kv-cache-mb")
        if blocks * size < wanted:
            logger.warning(
                "the context is %d tokens of %d; see --kv-cache-mb", blocks * size, wanted
            )
        return blocks, min(wanted, blocks * size)
