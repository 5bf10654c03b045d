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
EMPTY_BLOCKS = 1 << 14  # where no layer uses them: the prefix cache still keeps their tokens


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
        wanted, size = self.context(trained), ops.block_size
        costs = _Costs(ops, specs, wanted, self.step_tokens)
        least = costs.of_blocks(self.context_length or 8192) + FEWEST_STATES * costs.slot
        memory = self.cache_bytes or max(ops.cache_bytes(), least)
        if costs.slot > memory:
            state = f"{costs.slot / 2**20:.1f} MB"
            raise LoadError(f"one sequence's recurrent state takes {state}: raise --kv-cache-mb")
        opaque = any(isinstance(spec, OpaqueSpec) for spec in specs)
        states = self._states(costs, memory, opaque)
        blocks, window_blocks = self._blocks(costs, memory - states * costs.slot)
        if blocks * size < (self.context_length or 2):
            raise LoadError(f"the KV cache holds only {blocks * size} tokens: raise --kv-cache-mb")
        if blocks * size < wanted:
            logger.warning(
                "the context is %d tokens of %d; see --kv-cache-mb", blocks * size, wanted
            )
        if 0 < states < self.max_sequences:
            logger.info("the cache has recurrent state for %d sequences; see --kv-cache-mb", states)
        cache = CacheSize(blocks, window_blocks, costs.window, states, opaque)
        return cache, min(wanted, blocks * size)

    def _states(self, costs: "_Costs", memory: int, opaque: bool) -> int:
        """Half of the memory, or all that the blocks have no use for."""
        most = self.max_sequences * (1 if opaque else STATES_PER_SEQUENCE)
        if not costs.slot:
            return most if opaque else 0
        share = max(memory // 2, memory - costs.of_blocks(costs.context) * self.max_sequences)
        share = min(share, memory - costs.of_blocks(self.context_length or 0))
        return max(min(share // costs.slot, most), 1)

    def _blocks(self, costs: "_Costs", memory: int) -> tuple[int, int]:
        """Those of full attention, and window blocks."""
        blocks, window_blocks = costs.per_context * self.max_sequences, 0
        if costs.window_block:
            even = memory // (costs.block + costs.window_block)
            if even < costs.per_window:  # no sequence can get past the window
                return even, 0
            # Short sequences need as many of each kind. A long one needs few window blocks, so
            # half of them may give way to the model's context, and more to the operator's.
            spare = (memory - costs.per_context * costs.block) // costs.window_block
            kept = max(spare, costs.per_window, 0 if self.context_length else even // 2)
            window_blocks = min(kept, even, costs.per_window * self.max_sequences)
        if not costs.block:
            return min(blocks, max(costs.per_context, window_blocks, EMPTY_BLOCKS)), window_blocks
        return min(
            blocks, (memory - window_blocks * costs.window_block) // costs.block
        ), window_blocks


class _Costs:
    """The bytes of a block, a window block and a state slot, and how many one sequence needs."""

    def __init__(self, ops: Ops, specs: Sequence[CacheSpec], context: int, step: int) -> None:
        attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        self.context, self._block_size = context, ops.block_size
        self.window = max((spec.window or 0 for spec in attention), default=0)
        self.per_window = most_window_blocks(self.window, step, ops.block_size)
        self.per_context = -(-context // ops.block_size)
        sliding = [spec for spec in attention if spec.window and self.per_window < self.per_context]
        full = [spec for spec in attention if spec not in sliding]
        states = [spec for spec in specs if isinstance(spec, StateSpec)]
        self.block, self.window_block, self.slot = (
            KvCache(ops, kind, SMALLEST).nbytes for kind in (full, sliding, states)
        )
        opaque = [spec for spec in specs if isinstance(spec, OpaqueSpec)]
        self.block += sum(spec.token_bytes for spec in opaque) * ops.block_size

    def of_blocks(self, tokens: int) -> int:
        """The bytes for a sequence of that length."""
        blocks = min(-(-tokens // self._block_size), self.per_context)
        return blocks * self.block + min(blocks, self.per_window) * self.window_block
