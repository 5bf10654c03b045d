"""The slots of recurrent state. One slot holds the states of all layers, after some token.

A state cannot be cut back to an earlier token. So a step saves it, in a further slot, wherever a
sequence may have to go on from: after each token that a draft follows, and at the ends of some
blocks. The latter are snapshots, which the prefix cache holds under that block's key.
"""

from collections import Counter
from dataclasses import dataclass, field

from latentgate_models.text.core.block_pool import BlockKey, BlockPool, hash_block
from latentgate_models.text.core.sequence import Sequence

# How far before a prompt's end its snapshots are, at least.
TEMPLATE_TAIL = 8  # a chat template's last tokens may differ once the reply is in the history
QUESTION_TAIL = 256  # the next prompt may ask something else about the same text
DRAFT_SHARE = 4  # a draft takes one in so many of the available slots at most, as it may evict

StepSlots = tuple[int, tuple[tuple[int, int], ...]]  # the fields of `ops.StateSlots`


@dataclass
class _SequenceSlots:
    prompt_length: int
    prompt_hashes: list[bytes]  # of its first block, its first two, and so on
    wanted: set[int]  # counts of blocks after which to take a snapshot, besides the branches
    own: int | None = None  # while it runs. Steps overwrite it, so it is never a snapshot.
    saved: dict[int, int] = field(default_factory=dict)  # the slot after so many tokens
    reply_snapshot: BlockKey | None = None  # the latest past its prompt


class RecurrentStates:
    def __init__(self, pool: BlockPool, opaque: bool = False) -> None:
        self.pool, self.opaque = pool, opaque
        self._sequences: dict[Sequence, _SequenceSlots] = {}
        self._prompts: Counter[bytes] = Counter()  # how many of the prompts here have a prefix

    def add(self, sequence: Sequence) -> None:
        size, length = self.pool.block_size, len(sequence.tokens)
        hashes = sequence.block_hashes[:1]
        for index in range((length - TEMPLATE_TAIL) // size):
            hashes.append(hash_block(hashes[-1], sequence.block_tokens(index, size)))
        wanted = {(length - QUESTION_TAIL) // size} if length > 2 * QUESTION_TAIL else set()
        self._sequences[sequence] = _SequenceSlots(length, hashes[1:], wanted)
        self._prompts.update(hashes[1:])

    def remove(self, sequence: Sequence) -> None:
        for prefix in self._sequences.pop(sequence).prompt_hashes:
            self._prompts[prefix] -= 1
            if not self._prompts[prefix]:
                del self._prompts[prefix]

    def snapshot(self, sequence: Sequence, blocks: int) -> int | None:
        """The slot of its state after that many blocks, if the prefix cache has it."""
        return self.pool.find(*sequence.block_key(blocks - 1, self.pool.block_size))

    def resume(self, sequence: Sequence, blocks: int, matched: int) -> None:
        """From the snapshot after `blocks`. It leaves an earlier prompt after `matched` blocks,
        so the next prompt may well do the same."""
        slots = self._sequences[sequence]
        slots.wanted.add(matched)
        if blocks and (slot := self.snapshot(sequence, blocks)) is not None:
            self.pool.retain(slot)
            slots.saved[blocks * self.pool.block_size] = slot

    def allocate(self, sequence: Sequence) -> None:
        self._sequences[sequence].own = self.pool.allocate()

    def plan_snapshots(self, sequence: Sequence, start: int) -> list[int]:
        """Slots for the snapshots among its tokens from `start` to `computed`."""
        slots, size, taken = self._sequences[sequence], self.pool.block_size, []
        for blocks in range(start // size + 1, sequence.computed // size + 1):
            if self.pool.available and self._wants_snapshot(sequence, blocks):
                taken.append(self.pool.allocate())
                slots.saved[blocks * size] = taken[-1]
        return taken

    def fit_draft(self, sequence: Sequence) -> None:
        """Any of its tokens may be the first that is wrong, so the state before each is saved."""
        del sequence.draft[0 if self.opaque else self.pool.available // DRAFT_SHARE :]
        saved = self._sequences[sequence].saved
        for length in range(sequence.computed, sequence.computed + len(sequence.draft)):
            if length not in saved:
                saved[length] = self.pool.allocate()

    def step_slots(self, sequence: Sequence, start: int) -> StepSlots:
        """For its chunk from `start`, once that is final."""
        slots = self._sequences[sequence]
        assert slots.own is not None
        slots.saved.setdefault(sequence.computed + len(sequence.draft), slots.own)
        saves = [(end - start, slot) for end, slot in slots.saved.items() if end > start]
        return slots.saved[start] if start else -1, tuple(sorted(saves))

    def cache(self, sequence: Sequence, index: int) -> None:
        """Enter the state after a block in the prefix cache, if it is saved."""
        slots, end = self._sequences[sequence], (index + 1) * self.pool.block_size
        if (slot := slots.saved.get(end)) is not None and slot != slots.own:
            self.pool.cache(slot, *(key := sequence.block_key(index, self.pool.block_size)))
            if end > slots.prompt_length:
                if slots.reply_snapshot not in (None, key):
                    self.pool.uncache(*slots.reply_snapshot)
                slots.reply_snapshot = key

    def free_passed(self, sequence: Sequence) -> None:
        """All but the state after its computed tokens."""
        slots = self._sequences[sequence]
        others = sorted((end for end in slots.saved if end != sequence.computed), reverse=True)
        self.pool.release([slot for end in others if (slot := slots.saved.pop(end)) != slots.own])

    def free(self, sequence: Sequence) -> None:
        slots = self._sequences[sequence]
        self.pool.release([slot for slot in {*slots.saved.values(), slots.own} if slot is not None])
        slots.own, slots.saved = None, {}

    def _wants_snapshot(self, sequence: Sequence, blocks: int) -> bool:
        slots, size = self._sequences[sequence], self.pool.block_size
        if blocks * size > slots.prompt_length:
            return (blocks + 1) * size > sequence.length
        if blocks > len(slots.prompt_hashes):
            return False
        here, *after = (
            self._prompts[each] for each in slots.prompt_hashes[blocks - 1 : blocks + 1]
        )
        return blocks in slots.wanted or here > sum(after)  # a prompt ends here, or branches off
