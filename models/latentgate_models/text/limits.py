"""The operator's limits on a text model, and the size of the KV cache that follows from them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops
from latentgate_models.text.core.cache_spec import (
    AttentionSpec,
    CacheSize,
    CacheSpec,
    OpaqueSpec,
    StateSpec,
)
from latentgate_models.text.core.sliding_window import most_window_blocks
from latentgate_models.text.models.kv_cache import SMALLEST, KvCache

logger = logging.getLogger(__name__)

FEWEST_STATES = 4  # slots that the default memory has room for, beside the context
STATES_PER_SEQUENCE = 4  # at most: its own, and snapshots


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

    def cache(self, ops: Ops, trained: int, specs: Sequence[CacheSpec]) -> tuple[CacheSize, int]:
        """How the cache's memory is divided, and the context length that this allows."""
        size, wanted = ops.block_size, self.context(trained)
        attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        window = max((spec.window or 0 for spec in attention), default=0)
        per_window = most_window_blocks(window, self.step_tokens, size)
        per_context = -(-wanted // size)
        sliding = [spec for spec in attention if spec.window and per_window < per_context]
        full_bytes, sliding_bytes, slot_bytes = (
            KvCache(ops, kind, SMALLEST).nbytes
            for kind in (
                [spec for spec in attention if spec not in sliding],
                sliding,
                [spec for spec in specs if isinstance(spec, StateSpec)],
            )
        )

        def needed(tokens: int) -> int:
            """The bytes of one sequence's blocks."""
            blocks = -(-min(tokens, wanted) // size)
            return blocks * full_bytes + min(blocks, per_window) * sliding_bytes

        memory = self.cache_bytes or max(
            ops.cache_bytes(), needed(self.context_length or 8192) + FEWEST_STATES * slot_bytes
        )
        opaque = any(isinstance(spec, OpaqueSpec) for spec in specs)
        states = self.max_sequences if opaque else 0
        if slot_bytes:  # half of the memory, or all that the blocks have no use for
            share = max(memory // 2, memory - needed(wanted) * self.max_sequences)
            share = min(share, memory - needed(self.context_length or 0))
            states = max(min(share // slot_bytes, STATES_PER_SEQUENCE * self.max_sequences), 1)
        memory = max(memory - states * slot_bytes, 0)

        window_blocks = 0
        if sliding:
            # Short sequences need as many of each kind. A long one needs few window blocks, so up
            # to half of them give way to the context.
            even = memory // (full_bytes + sliding_bytes)
            spare = (memory - per_context * full_bytes) // sliding_bytes
            window_blocks = max(min(even, spare), 0 if self.context_length else even // 2)
            window_blocks = min(
                max(window_blocks, per_window), even, per_window * self.max_sequences
            )
            memory -= window_blocks * sliding_bytes
        blocks = per_context * self.max_sequences
        if full_bytes:
            blocks = min(blocks, memory // full_bytes)
        if sliding and window_blocks < per_window:
            blocks, window_blocks = min(blocks, window_blocks), 0

        if blocks * size < (self.context_length or 2):
            raise LoadError(f"the KV cache holds only {blocks * size} tokens: raise --kv-cache-mb")
        if slot_bytes > (self.cache_bytes or slot_bytes):
            raise LoadError(
                f"one sequence's state takes {slot_bytes / 2**20:.1f} MB: raise --kv-cache-mb"
            )
        if blocks * size < wanted:
            logger.warning(
                "the context is %d tokens of %d; see --kv-cache-mb", blocks * size, wanted
            )
        if 0 < states < self.max_sequences:
            logger.info("the cache has recurrent state for %d sequences; see --kv-cache-mb", states)
        return CacheSize(blocks, window_blocks, window, states, opaque), min(wanted, blocks * size)
