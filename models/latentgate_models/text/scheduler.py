"""Decides what each step computes.

There are no prefill and decode phases. A sequence has known tokens and computed tokens, and a step
spends one budget on closing that gap, oldest sequence first.
"""

from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from latentgate_models.text.pages import Pages, Tokens, chain


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the last is negative while it stands in for one still being sampled
    realm: str = ""  # sequences share pages only within a realm
    scoring: int | None = None  # logits are wanted from this position on, not only from the last
    draft: list[int] = field(default_factory=list)  # guesses at what follows; a step may cut them
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of what precedes each page, so far
    reused: int | None = None  # tokens that its first admission found in the cache

    @property
    def first_output(self) -> int:
        return len(self.tokens) - 1 if self.scoring is None else self.scoring


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]  # known ones, then the draft
    outputs: int  # how many of the last need logits


@dataclass
class Step:
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) pages, in order, first
    chunks: list[Chunk] = field(default_factory=list)
    filling: set[int] = field(default_factory=set)  # pages published ahead of this step's work


class Scheduler:
    def __init__(
        self, pages: Pages, max_sequences: int, step_tokens: int, reuse: bool = True
    ) -> None:
        self.pages, self.max_sequences = pages, max_sequences
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._step_tokens, self._reuse = step_tokens, reuse
        self._starved = False

    def room(self) -> int:
        """Sequences that could start now; none while one is waiting for pages."""
        if self._starved and self.waiting:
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
        self._vacate(sequence)

    def schedule(self) -> Step:
        """The step's known tokens count as computed from here on."""
        step, budget = Step(), self._step_tokens
        while budget:
            if len(step.chunks) == len(self.running) and not self._admit(step):
                break
            sequence = self.running[len(step.chunks)]
            if not self._grow(sequence):
                break
            step.chunks.append(self._chunk(sequence, budget, step))
            budget -= len(step.chunks[-1].tokens)
        return step

    def _admit(self, step: Step) -> bool:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        sequence, pages = self.waiting[0], self.pages
        sequence.digests = [sha256(sequence.realm.encode()).digest()]
        while True:
            tokens = self._next_page(sequence)[: sequence.first_output - sequence.computed]
            matched, page = pages.closest(sequence.digests[-1], tokens)
            if matched < pages.size:
                break
            pages.share(page)
            sequence.pages.append(page)
            sequence.digests.append(chain(sequence.digests[-1], tokens))
            sequence.computed += pages.size
        # Leave each running sequence a page to grow into, or it would pre-empt this one at once.
        self._starved = self._lacking(sequence) + len(self.running) > pages.available
        if self._starved:
            self._vacate(sequence)
            return False
        self.running.append(self.waiting.popleft())
        self._grow(sequence)
        if matched and page not in step.filling:
            step.copies.append((page, sequence.pages[sequence.computed // pages.size]))
            sequence.computed += matched
        if sequence.reused is None:
            sequence.reused = sequence.computed
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find pages for its known tokens, pre-empting the youngest. False if that is itself."""
        while self._lacking(sequence) > self.pages.available:
            youngest = self.running.pop()
            self._vacate(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        sequence.pages += [self.pages.allocate() for _ in range(self._lacking(sequence))]
        return True

    def _chunk(self, sequence: Sequence, budget: int, step: Step) -> Chunk:
        size, start = self.pages.size, sequence.computed
        known = sequence.tokens[start : start + budget]
        end = sequence.computed = start + len(known)
        # Every layer stores a step's keys before it attends, so pages can be shared at once.
        while self._reuse and len(sequence.digests) * size <= end:
            page, tokens = sequence.pages[len(sequence.digests) - 1], self._next_page(sequence)
            if tokens[-1] < 0:
                break
            self.pages.publish(page, sequence.digests[-1], tokens)
            sequence.digests.append(chain(sequence.digests[-1], tokens))
            step.filling.add(page)
        del sequence.draft[budget - len(known) :]
        if end + len(sequence.draft) > len(sequence.pages) * size and self.pages.available:
            sequence.pages.append(self.pages.allocate())
        del sequence.draft[len(sequence.pages) * size - end :]
        outputs = max(end - max(start, sequence.first_output), 0) + len(sequence.draft)
        return Chunk(sequence, start, known + sequence.draft, outputs)

    def _next_page(self, sequence: Sequence) -> Tokens:
        start = (len(sequence.digests) - 1) * self.pages.size
        return tuple(sequence.tokens[start : start + self.pages.size])

    def _lacking(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.pages.size) - len(sequence.pages)

    def _vacate(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages, sequence.draft, sequence.computed = [], [], 0
