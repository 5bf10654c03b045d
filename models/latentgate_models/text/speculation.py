"""Guesses at a sequence's next tokens, which the same step then checks.

A guess is kept only where it equals what the seeded sampler picks, so it never changes the output.
It pays while a step is bound by reading the weights, since further rows are then nearly free.
"""

from collections.abc import Sequence as Series
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from latentgate_models.ops import Ops, Span
from latentgate_models.text.choice import Choice
from latentgate_models.text.model import Model
from latentgate_models.text.scheduler import Sequence, Step

ROWS = 16  # a step of this many rows takes about twice as long as one of a single row
LONGEST_MATCH = 16


def spare_rows(sequences: int) -> int:
    """Guesses for each sequence; none once the batch alone keeps the cores busy."""
    return max(ROWS // sequences - 2, 0)


class Drafter(Protocol):
    def propose(self, sequence: Sequence, most: int) -> list[int]:
        """Before scheduling: a draft of up to `most` tokens."""

    def revise(self, step: Step, choices: Series[Choice]) -> None:
        """After scheduling: a chance to change the chunks' drafts, but not their lengths."""


@dataclass
class _Record:
    """How a sequence's drafts have fared."""

    trust: float = 0.5  # a running mean of whether a draft's first token was right
    guess: tuple[int, int] | None = None  # (position, token) of the last draft's first
    text: str = ""  # its tokens as characters, for `str.rfind`

    def update(self, tokens: list[int]) -> None:
        if self.guess and self.guess[0] < len(tokens):
            self.trust += ((tokens[self.guess[0]] == self.guess[1]) - self.trust) / 8
        self.guess = None
        self.text += "".join(map(chr, tokens[len(self.text) :]))


class Lookup:
    """Finds the sequence's ending earlier in itself, and guesses that it goes on as it did then."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        record = self._records.setdefault(sequence, _Record())
        record.update(sequence.tokens)
        text, after, matched = record.text, 0, 0
        length = 1 if record.trust > 0.3 else 2 if record.trust > 0.1 else 4
        while length <= LONGEST_MATCH and (at := text.rfind(text[-length:], 0, -1)) >= 0:
            after, matched, length = at + length, length, 2 * length
        if not matched:
            return []
        # The longer the match and the better the record, the further it is likely to hold.
        source, count = sequence.tokens[after : after + most], round(2 * matched * record.trust)
        draft = [source[i % len(source)] for i in range(min(max(count, 1), most))]
        record.guess = len(text), draft[0]
        return draft

    def revise(self, step: Step, choices: Series[Choice]) -> None:
        """Its guesses are final."""


class DraftModel:
    """A small model follows every step, on its own copy of the same pages, and writes the drafts.

    It samples with the large model's noise, so the two agree more often than by chance.
    """

    def __init__(self, model: Model, ops: Ops, vocabulary: int) -> None:
        self._model, self._ops, self._vocabulary = model, ops, vocabulary
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        record = self._records.setdefault(sequence, _Record())
        record.update(sequence.tokens)
        trying_again = len(sequence.tokens) % 16 == 0
        return [0] * min(max(int(6 * record.trust - 1), trying_again), most)

    def revise(self, step: Step, choices: Series[Choice]) -> None:
        spans = []
        for sequence, start, _, _ in step.chunks:
            start = max(start - 1, 0)  # the end of a draft that was wholly right is still unread
            known = [t % self._vocabulary for t in sequence.tokens[start : sequence.computed]]
            spans.append(Span(known, start, sequence.pages, bool(sequence.draft)))
        logits, ahead = self._model.forward(spans, step.copies), 0
        pairs = list(zip(step.chunks, choices, strict=True))
        while pairs := [pair for pair in pairs if len(pair[0].sequence.draft) > ahead]:
            if ahead:
                spans = [
                    Span([each.draft[ahead - 1]], each.computed + ahead - 1, each.pages, 1)
                    for each in (chunk.sequence for chunk, _ in pairs)
                ]
                logits = self._model.forward(spans, [])
            draws = [
                choice.sampler.draw(row, ahead=ahead)._replace(edits=None)
                for row, (_, choice) in enumerate(pairs)
            ]
            tokens = self._ops.sample(logits[:, : self._vocabulary], draws)
            for (chunk, _), token in zip(pairs, tokens, strict=True):
                sequence = chunk.sequence
                sequence.draft[ahead] = chunk.tokens[1 + ahead] = max(token, 0)
                self._records[sequence].guess = sequence.computed, sequence.draft[0]
            ahead += 1
