"""Gives sequences their blocks, and finds their prefixes in the prefix cache."""

from dataclasses import dataclass, field
from hashlib import sha256

from latentgate_models.text.core.block_pool import BlockPool, Tokens, hash_block
from latentgate_models.text.core.sequence import Sequence


@dataclass
class CacheStep:
    """What one step does to the cache."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, made first
    filling: set[int] = field(default_factory=set)  # blocks cached ahead of this step's work


class KvCacheManager:
    def __init__(self, pool: BlockPool, prefix_caching: bool = True) -> None:
        self.pool, self._prefix_caching = pool, prefix_caching

    def uncached(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens the prefix cache lacks now."""
        matched, _ = self._take_cached_prefix(sequence)
        tokens = sequence.uncomputed - matched
        self.free(sequence)
        return tokens

    def admit(self, sequence: Sequence, reserve: int, step: CacheStep) -> bool:
        """Blocks for all its known tokens, if that leaves `reserve` available."""
        matched, block = self._take_cached_prefix(sequence)
        if self.lacking(sequence) + reserve > self.pool.available:
            self.free(sequence)
            return False
        self.allocate(sequence)
        if matched and block not in step.filling:
            target = sequence.block_table[sequence.computed // self.pool.block_size]
            step.copies.append((block, target))
            sequence.computed += matched
        return True

    def lacking(self, sequence: Sequence) -> int:
        """Blocks that its known tokens need beyond those that it has."""
        return -(-sequence.length // self.pool.block_size) - len(sequence.block_table)

    def allocate(self, sequence: Sequence) -> None:
        sequence.block_table += [self.pool.allocate() for _ in range(self.lacking(sequence))]

    def advance(self, sequence: Sequence, tokens: int, step: CacheStep) -> None:
        """Count more tokens as computed, and cache the blocks that they fill.

        Every layer stores a step's keys before it attends, so the blocks can be shared at once.
        """
        sequence.computed += tokens
        known, hashes = min(sequence.computed, len(sequence.tokens)), sequence.block_hashes
        while self._prefix_caching and len(hashes) * self.pool.block_size <= known:
            block, own = sequence.block_table[len(hashes) - 1], self._next_block(sequence)
            self.pool.cache(block, hashes[-1], own)
            hashes.append(hash_block(hashes[-1], own))
            step.filling.add(block)

    def fit_draft(self, sequence: Sequence) -> None:
        """A draft may take one free block, and is cut where that is too little."""
        size, table = self.pool.block_size, sequence.block_table
        if sequence.length + len(sequence.draft) > len(table) * size and self.pool.available:
            table.append(self.pool.allocate())
        del sequence.draft[len(table) * size - sequence.length :]

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table, sequence.draft, sequence.computed = [], [], 0

    def _take_cached_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Shares the blocks that match whole. Returns `longest_match` for the block after them."""
        pool, hashes = self.pool, [sha256(sequence.cache_salt.encode()).digest()]
        sequence.block_hashes = hashes
        while True:
            tokens = self._next_block(sequence)[: sequence.first_output - sequence.computed]
            matched, block = pool.longest_match(hashes[-1], tokens)
            if matched < pool.block_size:
                return matched, block
            pool.retain(block)
            sequence.block_table.append(block)
            hashes.append(hash_block(hashes[-1], tokens))
            sequence.computed += pool.block_size

    def _next_block(self, sequence: Sequence) -> Tokens:
        start = (len(sequence.block_hashes) - 1) * self.pool.block_size
        return tuple(sequence.tokens[start : start + self.pool.block_size])
