"""Gives sequences their blocks and state slots, and finds their prefixes in the prefix cache."""

from dataclasses import dataclass, field
from hashlib import sha256
from itertools import product

from latentgate_models.text.core.block_pool import BlockPool, hash_block
from latentgate_models.text.core.recurrent_state import RecurrentStates
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.core.sliding_window import WindowBlocks


@dataclass
class CacheStep:
    """What one step does to the cache."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, made first
    filling: set[int] = field(default_factory=set)  # blocks cached ahead of this step's work
    saving: set[int] = field(default_factory=set)  # the same for state slots


class KvCacheManager:
    """Every sequence has blocks of `pool` for all its tokens. They carry the prefix cache's hashes,
    even where no layer keeps anything in them."""

    def __init__(
        self,
        pool: BlockPool,
        prefix_caching: bool = True,
        windows: WindowBlocks | None = None,
        states: RecurrentStates | None = None,
    ) -> None:
        self.pool, self.windows, self.states = pool, windows, states
        self._prefix_caching = prefix_caching
        self._others = [other for other in (windows, states) if other]
        self.pools = [pool, *(other.pool for other in self._others)]

    def add(self, sequence: Sequence) -> int:
        """Returns how many of a new sequence's tokens the prefix cache lacks now."""
        blocks, matched, _ = self._match(sequence)
        if self.states:
            self.states.add(sequence)
        whole = self._resumable(sequence, len(blocks))
        return sequence.length - whole * self.pool.block_size - matched

    def remove(self, sequence: Sequence) -> None:
        """After `free`, if it ran."""
        if self.states:
            self.states.remove(sequence)

    def admit(self, sequence: Sequence, reserve: int, step: CacheStep) -> bool:
        """Room for all its known tokens, if that leaves `reserve` blocks available."""
        blocks, matched, block = self._match(sequence)
        whole = self._resumable(sequence, len(blocks))
        if self.states and whole and self.states.snapshot(sequence, whole) in step.saving:
            return False  # unlike a block, a state can be read only by the next step
        self._resume(sequence, blocks, whole)
        if (
            self.lacking(sequence) + reserve > self.pool.available
            or self.lacks_window_blocks(sequence, reserve)
            or (self.states and not self.states.pool.available)
        ):
            self.free(sequence)
            return False
        self.allocate(sequence)
        if self.states:
            self.states.allocate(sequence)
        if matched and block not in step.filling:
            step.copies.append((block, sequence.block_table[whole]))
            sequence.computed += matched
        return True

    def lacking(self, sequence: Sequence) -> int:
        """Blocks that its known tokens need beyond those that it has."""
        return -(-sequence.length // self.pool.block_size) - len(sequence.block_table)

    def lacks_window_blocks(self, sequence: Sequence, reserve: int) -> bool:
        if not self.windows:
            return False
        return self.windows.lacking_at_peak(sequence) + reserve > self.windows.pool.available

    def free_passed(self, running: list[Sequence], step: CacheStep) -> None:
        """Between steps: release what sequences have no more use for."""
        for sequence, other in product(running, self._others):
            self._cache_blocks(sequence, step)  # such as those that a draft has filled
            other.free_passed(sequence)

    def growing(self, running: list[Sequence]) -> list[Sequence]:
        """Those that may lack a block. In most steps most have room in their last one."""
        size = self.pool.block_size
        return [s for s in running if self.windows or s.length > len(s.block_table) * size]

    def can_allocate(self, sequence: Sequence) -> bool:
        if self.windows and self.windows.lacking(sequence) > self.windows.pool.available:
            return False
        return self.lacking(sequence) <= self.pool.available

    def allocate(self, sequence: Sequence) -> None:
        sequence.block_table += [self.pool.allocate() for _ in range(self.lacking(sequence))]
        if self.windows:
            self.windows.allocate(sequence)

    def advance(self, sequence: Sequence, tokens: int, step: CacheStep) -> None:
        """Count more tokens as computed, and cache the blocks that they fill.

        Every layer stores a step's keys before it attends, so the blocks can be shared at once.
        """
        sequence.computed += tokens
        if self.states and self._prefix_caching:
            step.saving.update(self.states.plan_snapshots(sequence, sequence.computed - tokens))
        if sequence.computed >= len(sequence.block_hashes) * self.pool.block_size:
            self._cache_blocks(sequence, step)

    def fit_draft(self, sequence: Sequence) -> None:
        """A draft may take one free block, and is cut where that is too little."""
        _fit_draft(sequence, self.pool, sequence.block_table, 0)
        if self.windows:
            _fit_draft(sequence, self.windows.pool, sequence.window_blocks, sequence.window_start)
        if self.states:
            self.states.fit_draft(sequence)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table, sequence.draft, sequence.computed = [], [], 0
        for other in self._others:
            other.free(sequence)

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.reset_prefix_cache()

    def _match(self, sequence: Sequence) -> tuple[list[int], int, int]:
        """The cached blocks that it starts with, then `longest_match` for the block after them.

        A model with windows or states can resume only at the end of a block.
        """
        size, blocks = self.pool.block_size, list[int]()
        sequence.block_hashes = [sha256(sequence.cache_salt.encode()).digest()]
        while True:
            parent, tokens = sequence.block_key(len(blocks), size)
            tokens = tokens[: sequence.first_output - len(blocks) * size]
            matched, block = self.pool.longest_match(parent, tokens)
            if matched < size:
                return blocks, 0 if self._others else matched, block
            blocks.append(block)
            sequence.block_hashes.append(hash_block(parent, tokens))

    def _resumable(self, sequence: Sequence, matched: int) -> int:
        """The most of its `matched` blocks after which every kind of layer can go on."""
        for blocks in range(matched, 0, -1):
            if self.states and self.states.snapshot(sequence, blocks) is None:
                continue
            if not self.windows or self.windows.can_resume(sequence, blocks):
                return blocks
        return 0

    def _resume(self, sequence: Sequence, matched: list[int], whole: int) -> None:
        sequence.block_table, sequence.computed = matched[:whole], whole * self.pool.block_size
        for block in sequence.block_table:
            self.pool.retain(block)
        if self.windows:
            self.windows.resume(sequence, whole)
        if self.states:
            self.states.resume(sequence, whole, len(matched))
        del sequence.block_hashes[whole + 1 :]

    def _cache_blocks(self, sequence: Sequence, step: CacheStep) -> None:
        known, hashes = min(sequence.computed, len(sequence.tokens)), sequence.block_hashes
        while self._prefix_caching and len(hashes) * self.pool.block_size <= known:
            index = len(hashes) - 1
            key = sequence.block_key(index, self.pool.block_size)
            self.pool.cache(sequence.block_table[index], *key)
            step.filling.add(sequence.block_table[index])
            for other in self._others:
                other.cache(sequence, index)
            hashes.append(hash_block(*key))


def _fit_draft(sequence: Sequence, pool: BlockPool, blocks: list[int], first: int) -> None:
    """`blocks` are the sequence's from its block number `first` on."""
    room = (first + len(blocks)) * pool.block_size - sequence.length
    if len(sequence.draft) > room and pool.available:
        blocks.append(pool.allocate())
        room += pool.block_size
    del sequence.draft[room:]
