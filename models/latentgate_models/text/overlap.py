"""The text engine for a device with a queue: each step is launched before the last one's tokens
are read, so the host's work hides behind the device's.

A sequence enters that step with a stand-in for its newest token, which the device fills in. Its
draw is made only once the token is known, so grammars and penalties overlap like anything else.
A sequence that turns out to have ended has wasted one row.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

from torch import Tensor

from latentgate_models.ops import QueuedOps
from latentgate_models.text.choice import Choice
from latentgate_models.text.engine import TextEngine, Turn
from latentgate_models.text.speculation import Drafter, spare_rows


class Flight(NamedTuple):
    """Draws that are queued."""

    choices: list[Choice]
    tokens: Callable[[], list[int]]


class OverlappedEngine(TextEngine):
    """Its model must take stand-ins, and its drafter must need no model."""

    _flight: Flight | None = None

    def _advance(self) -> None:
        try:
            turns, logits = self._forward_ahead(self._flight) if self._flight else self._forward()
        finally:
            flight, self._flight = self._flight, None
        if flight:
            for choice, token in zip(flight.choices, flight.tokens(), strict=True):
                self._roster.accept(choice, token)
        turns = [turn for turn in turns if turn.choice.sequence in self._choices]
        if self._must_wait(turns):
            while turns:
                turns = self._sample(turns, logits)
        elif draws := self._draws(turns):
            tokens = cast(QueuedOps, self._ops).sample_later(logits, list(draws.values()))
            self._flight = Flight([turn.choice for turn in draws], tokens)

    def _forward_ahead(self, flight: Flight) -> tuple[list[Turn], Tensor]:
        standing = []
        for i, choice in enumerate(flight.choices):
            if choice.generated + 1 == choice.limit:
                self.scheduler.remove(choice.sequence)  # its last token needs no row
            elif choice.sequence in self._choices:
                choice.sequence.tokens.append(~i)
                standing.append(choice.sequence)
        try:
            busy = self.scheduler.running or self.scheduler.waiting
            return self._forward() if busy else ([], Tensor())
        finally:
            for sequence in standing:
                sequence.tokens.pop()

    def _draft(self, drafter: Drafter) -> None:
        if not self._flight:  # a guess starts from the newest token
            super()._draft(drafter)

    def _must_wait(self, turns: list[Turn]) -> bool:
        """Logprobs and drafts need the logits after the token is known, and the next step would
        overwrite them. A confident guess is also worth more than the overlap."""
        if any(t.choice.request.logprobs is not None or t.choice.sequence.draft for t in turns):
            return True
        drafter = self._drafter
        if not (drafter and turns and spare_rows(len(self._choices))):
            return False
        return any(len(drafter.propose(turn.choice.sequence, 2)) == 2 for turn in turns)
