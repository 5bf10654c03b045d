"""Decides what each step computes: continuous batching, chunked prefill and fair sharing.

There are no prefill and decode phases. A sequence has known tokens and computed tokens, and a step
spends one token budget on closing that gap. Tenants get equal shares of the budget, the sequence
slots and the KV cache, and what one leaves goes to the others. Within a tenant, decoding comes
first and prompts go in order, except that a much shorter prompt goes beside a long one.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from latentgate_models.text.core import preemption
from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.core.kv_cache_manager import CacheStep, KvCacheManager
from latentgate_models.text.core.recurrent_state import RecurrentStates, StepSlots
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.core.sliding_window import WindowBlocks

# A sequence that needs much of the cache would never find it free among a flow of small ones.
MAX_OVERTAKES = 16  # by its own tenant's; then they wait too
MAX_STALL = 256  # steps in which its tenant runs nothing; then all other tenants' wait


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]  # known ones, then 0 for each placeholder, then the draft
    outputs: int  # how many of the last need logits


@dataclass
class SchedulerOutput(CacheStep):
    chunks: list[Chunk] = field(default_factory=list)
    starts: dict[Sequence, int] = field(default_factory=dict)
    states: dict[Sequence, StepSlots] = field(default_factory=dict)  # in a recurrent model


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_sequences: int,
        step_tokens: int,
        prefix_caching: bool = True,
        windows: WindowBlocks | None = None,
        states: RecurrentStates | None = None,
    ) -> None:
        self.pool, self.max_sequences, self._step_tokens = pool, max_sequences, step_tokens
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.cache = KvCacheManager(pool, prefix_caching, windows, states)
        self._queues: dict[str, deque[Sequence]] = {}  # each tenant's waiting sequences
        self._widths: Counter[str] = Counter()  # each job's running sequences
        self._stalls: dict[str, int] = {}  # steps for which a tenant has waited with none running
        self._protected: set[Sequence] = set()  # admitted after a stall, so they do not give way
        self._out_of_blocks = False

    @classmethod
    def for_cache(
        cls, size: CacheSize, block_size: int, max_sequences: int, step_tokens: int
    ) -> Self:
        windows = states = None
        if size.window_blocks:
            pool = BlockPool(size.window_blocks, block_size)
            windows = WindowBlocks(pool, size.window, step_tokens)
        if size.states:
            states = RecurrentStates(BlockPool(size.states, block_size), size.opaque)
            max_sequences = min(max_sequences, size.states)
        pool = BlockPool(size.blocks, block_size)
        return cls(pool, max_sequences, step_tokens, not size.opaque, windows, states)

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    def room(self) -> int:
        """Sequences that could start now; none while one is waiting for blocks."""
        if self._out_of_blocks and self._queues:
            return 0
        return self.max_sequences - len(self.running) - sum(map(len, self._queues.values()))

    def backlogged(self) -> set[str]:
        """Tenants that have a job here with nothing running."""
        return {tenant for tenant in self._queues if not self._widths[self._next(tenant).job]}

    def fits(self, sequence: Sequence, more: int = 0) -> bool:
        """Whether the sliding-window layers have room for a new sequence's longest chunk, even if
        it is pre-empted after `more` tokens."""
        windows = self.cache.windows
        return not windows or windows.lacking_at_peak(sequence, more) <= windows.pool.count

    def add(self, sequence: Sequence) -> None:
        """It must fit in the cache by itself, with all that it will generate."""
        sequence.prefill = self.cache.add(sequence)
        self._queues.setdefault(sequence.tenant, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self._queues.get(sequence.tenant, ()):
            self._dequeue(sequence)
        else:
            return
        self.cache.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        """The step's known tokens count as computed from here on."""
        step, budget, self._out_of_blocks = SchedulerOutput(), self._step_tokens, False
        # All pre-emption comes first, since blocks that this step fills are shared at once.
        self._grow(step)
        for tenant in list(self._queues):
            self._admit_by_preemption(self._next(tenant), step)
        groups = preemption.by_tenant(self.running)
        tenants = sorted({*groups, *self._queues}, key=lambda tenant: (len(groups[tenant]), tenant))
        while budget > 0 and tenants:
            share = max(budget // len(tenants), 1)
            for tenant in tenants[:budget]:
                spent = self._spend(tenant, share, step)
                budget -= spent
                if spent < share:
                    tenants.remove(tenant)
        step.chunks = [_chunk(sequence, start) for sequence, start in step.starts.items()]
        if states := self.cache.states:
            step.states = {each: states.step_slots(each, at) for each, at in step.starts.items()}
        busy = {sequence.tenant for sequence in self.running} if self._queues else set()
        self._stalls = {t: self._stalls.get(t, 0) + 1 for t in self._queues if t not in busy}
        return step

    def _grow(self, step: SchedulerOutput) -> None:
        """Blocks for the running sequences' new tokens."""
        self.cache.free_passed(self.running, step)
        for sequence in self.cache.growing(self.running):
            while sequence.block_table and not self.cache.can_allocate(sequence):
                self._preempt(preemption.victim_for_growth(self.running))
            if sequence.block_table:
                self.cache.allocate(sequence)

    def _admit_by_preemption(self, sequence: Sequence, step: SchedulerOutput) -> None:
        if self._victim(sequence):
            while not self._admit(sequence, step) and (victim := self._victim(sequence)):
                self._preempt(victim)

    def _victim(self, sequence: Sequence) -> Sequence | None:
        """Who should give way, if a slot or blocks may be lacking for `sequence`."""
        usage: preemption.Usage
        if len(self.running) >= self.max_sequences:
            usage, needed, total = len, 1, self.max_sequences
        elif (needed := self.cache.lacking(sequence)) + len(self.running) > self.pool.available:
            usage, total = preemption.blocks_held, self.pool.count
        elif (windows := self.cache.windows) and self.cache.lacks_window_blocks(
            sequence, len(self.running)
        ):
            usage, needed = preemption.window_blocks_held, windows.lacking_at_peak(sequence)
            total = windows.pool.count
        else:
            return None
        if self._held_back(sequence):
            return None
        tenants = len({*self._queues, *(each.tenant for each in self.running)})
        candidates = [each for each in self.running if each not in self._protected]
        share = max(total // tenants, 1)
        return preemption.victim_for_admission(sequence, candidates, usage, needed, share)

    def _spend(self, tenant: str, budget: int, step: SchedulerOutput) -> int:
        """Returns how much of `budget` the tenant could use: more, if it finished an image."""
        left, prompts = budget, []
        for sequence in self.running:
            if sequence.tenant == tenant and (uncomputed := sequence.uncomputed):
                if uncomputed == 1:
                    left -= self._advance(sequence, left, step)
                else:
                    prompts.append(sequence)
        if prompts:
            oldest, shorter = prompts[0], sorted(prompts[1:], key=lambda each: each.uncomputed)
            half, most = left // 2, oldest.uncomputed // 2
            while half > 0 and (
                short := shorter.pop(0) if shorter else self._short(tenant, most, step)
            ):
                spent = self._advance(short, half, step)
                half, left = half - spent, left - spent
            for sequence in prompts:
                left -= self._advance(sequence, left, step)
        while left > 0 and (admitted := self._admit_next(tenant, step)):
            left -= self._advance(admitted, left, step)
        return budget - left

    def _advance(self, sequence: Sequence, budget: int, step: SchedulerOutput) -> int:
        start = sequence.computed
        if budget <= 0 or not (tokens := sequence.chunk_end(budget) - start):
            return 0
        step.starts.setdefault(sequence, start)
        self.cache.advance(sequence, tokens, step)
        if sequence.draft:
            del sequence.draft[budget - tokens :]
            self.cache.fit_draft(sequence)
        return tokens + len(sequence.draft)

    def _next(self, tenant: str) -> Sequence:
        """Its first waiting sequence, of those whose job has the fewest running."""
        queue = self._queues[tenant]
        if not self._widths[queue[0].job]:
            return queue[0]
        return min(queue, key=lambda sequence: self._widths[sequence.job])

    def _admit_next(self, tenant: str, step: SchedulerOutput) -> Sequence | None:
        if tenant not in self._queues or len(self.running) >= self.max_sequences:
            return None
        if self._admit(first := self._next(tenant), step):
            return first
        if first.overtaken < MAX_OVERTAKES and (
            short := self._short(tenant, first.prefill // 2, step)
        ):
            first.overtaken += 1
            return short
        return None

    def _short(self, tenant: str, most: int, step: SchedulerOutput) -> Sequence | None:
        """Admits the shortest prompt of a job that has not started, if it has at most `most`."""
        unstarted = (each for each in self._queues.get(tenant, ()) if not self._widths[each.job])
        shortest = min(unstarted, key=lambda sequence: sequence.prefill, default=None)
        admitted = shortest and shortest.prefill <= most and self._admit(shortest, step)
        return shortest if admitted else None

    def _admit(self, sequence: Sequence, step: SchedulerOutput) -> bool:
        if len(self.running) >= self.max_sequences or self._held_back(sequence):
            return False
        # Leave each running sequence a block to grow into, or it would pre-empt this one at once.
        if not self.cache.admit(sequence, len(self.running), step):
            self._out_of_blocks = True
            return False
        if self._stalls.pop(sequence.tenant, 0) > MAX_STALL:
            self._protected.add(sequence)
        self._dequeue(sequence)
        self.running.append(sequence)
        self._widths[sequence.job] += 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _held_back(self, sequence: Sequence) -> bool:
        """Whether another tenant has stalled for so long that it must be admitted first."""
        longest = max(self._stalls, key=self._stalls.__getitem__, default=sequence.tenant)
        return longest != sequence.tenant and self._stalls[longest] > MAX_STALL

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        sequence.prefill = sequence.length
        self._queues.setdefault(sequence.tenant, deque()).appendleft(sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._protected.discard(sequence)
        self.cache.free(sequence)
        self._widths[sequence.job] -= 1
        if not self._widths[sequence.job]:
            del self._widths[sequence.job]

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.tenant]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.tenant]
            self._stalls.pop(sequence.tenant, None)


def _chunk(sequence: Sequence, start: int) -> Chunk:
    end, draft, first = sequence.computed, sequence.draft, sequence.first_output
    known = sequence.tokens[start:end]
    known += [0] * (end - start - len(known)) + draft
    outputs = end - (start if start > first else first) if end > first else 0
    return Chunk(sequence, start, known, outputs + len(draft))
