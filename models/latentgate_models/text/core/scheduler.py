"""Decides what each step computes: continuous batching, chunked prefill and pre-emption.

There are no prefill and decode phases. A sequence has known tokens and computed tokens, and a step
spends one token budget on closing that gap, oldest sequence first.
"""

from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from latentgate_models.text.core.block_pool import BlockPool, Tokens, hash_block


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    cache_salt: str = ""  # only sequences with the same salt share blocks
    logprobs_from: int | None = None  # logits are wanted from this position on, not only the last
    draft: list[int] = field(default_factory=list)  # speculative tokens; a step may cut them
    placeholders: int = 0  # tokens after `tokens` that are still being sampled
    computed: int = 0
    block_table: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # of what precedes each block, so far
    cached_tokens: int | None = None  # what its first admission found in the prefix cache

    @property
    def length(self) -> int:
        return len(self.tokens) + self.placeholders

    @property
    def first_output(self) -> int:
        return self.length - 1 if self.logprobs_from is None else self.logprobs_from


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]  # known ones, then 0 for each placeholder, then the draft
    outputs: int  # how many of the last need logits


@dataclass
class SchedulerOutput:
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, made first
    chunks: list[Chunk] = field(default_factory=list)
    filling: set[int] = field(default_factory=set)  # blocks cached ahead of this step's work


class Scheduler:
    def __init__(
        self, pool: BlockPool, max_sequences: int, step_tokens: int, prefix_caching: bool = True
    ) -> None:
        self.pool, self.max_sequences = pool, max_sequences
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._step_tokens, self._prefix_caching = step_tokens, prefix_caching
        self._out_of_blocks = False

    def room(self) -> int:
        """Sequences that could start now; none while one is waiting for blocks."""
        if self._out_of_blocks and self.waiting:
            return 0
        return self.max_sequences - len(self.running) - len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        """It must fit in the cache by itself, with all that it will generate."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._free(sequence)

    def schedule(self) -> SchedulerOutput:
        """The step's known tokens count as computed from here on."""
        step, budget = SchedulerOutput(), self._step_tokens
        while budget:
            if len(step.chunks) == len(self.running) and not self._admit(step):
                break
            sequence = self.running[len(step.chunks)]
            if not self._allocate(sequence):
                break
            step.chunks.append(self._chunk(sequence, budget, step))
            budget -= len(step.chunks[-1].tokens)
        return step

    def _admit(self, step: SchedulerOutput) -> bool:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        sequence, pool = self.waiting[0], self.pool
        matched, block = self._take_cached_prefix(sequence)
        # Leave each running sequence a block to grow into, or it would pre-empt this one at once.
        self._out_of_blocks = self._lacking(sequence) + len(self.running) > pool.available
        if self._out_of_blocks:
            self._free(sequence)
            return False
        self.running.append(self.waiting.popleft())
        self._allocate(sequence)
        if matched and block not in step.filling:
            step.copies.append((block, sequence.block_table[sequence.computed // pool.block_size]))
            sequence.computed += matched
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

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

    def _allocate(self, sequence: Sequence) -> bool:
        """Find blocks for its known tokens, pre-empting the youngest. False if that is itself."""
        while self._lacking(sequence) > self.pool.available:
            youngest = self.running.pop()
            self._free(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        sequence.block_table += [self.pool.allocate() for _ in range(self._lacking(sequence))]
        return True

    def _chunk(self, sequence: Sequence, budget: int, step: SchedulerOutput) -> Chunk:
        size, start, table = self.pool.block_size, sequence.computed, sequence.block_table
        end = sequence.computed = min(start + budget, sequence.length)
        known, hashes = sequence.tokens[start:end], sequence.block_hashes
        # Every layer stores a step's keys before it attends, so blocks can be shared at once.
        while self._prefix_caching and len(hashes) * size <= start + len(known):
            block, tokens = table[len(hashes) - 1], self._next_block(sequence)
            self.pool.cache(block, hashes[-1], tokens)
            hashes.append(hash_block(hashes[-1], tokens))
            step.filling.add(block)
        known += [0] * (end - start - len(known))
        del sequence.draft[budget - len(known) :]
        if end + len(sequence.draft) > len(table) * size and self.pool.available:
            table.append(self.pool.allocate())
        del sequence.draft[len(table) * size - end :]
        outputs = max(end - max(start, sequence.first_output), 0) + len(sequence.draft)
        return Chunk(sequence, start, known + sequence.draft, outputs)

    def _next_block(self, sequence: Sequence) -> Tokens:
        start = (len(sequence.block_hashes) - 1) * self.pool.block_size
        return tuple(sequence.tokens[start : start + self.pool.block_size])

    def _lacking(self, sequence: Sequence) -> int:
        return -(-sequence.length // self.pool.block_size) - len(sequence.block_table)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table, sequence.draft, sequence.computed = [], [], 0
