"""LongRoPE rotates all of a sequence's keys by other frequencies once it is past a length.

So a sequence is computed again at that point, and short and long ones share no blocks.
"""

from dataclasses import dataclass

from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.core.sequence import Sequence

SHORT, LONG = "short:", "long:"  # before each sequence's own cache salt


@dataclass(frozen=True)
class LongRope:
    short_context: int

    def is_long(self, sequence: Sequence) -> bool:
        return sequence.length > self.short_context

    def add(self, sequence: Sequence) -> None:
        sequence.cache_salt = (LONG if self.is_long(sequence) else SHORT) + sequence.cache_salt

    def before_step(self, sequence: Sequence, scheduler: Scheduler) -> None:
        if not sequence.cache_salt.startswith(SHORT):
            return
        if self.is_long(sequence):
            scheduler.remove(sequence)
            sequence.cache_salt = LONG + sequence.cache_salt.removeprefix(SHORT)
            scheduler.add(sequence)
        else:
            del sequence.draft[self.short_context - sequence.length :]
