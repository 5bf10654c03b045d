"""Speculative decoding: proposers write a draft of the next tokens, which the same step verifies.

A draft token is kept only where it equals what the seeded sampler picks, so it never changes the
output. It pays while a step is bound by reading the weights, since further rows are nearly free.
"""

from collections import abc
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from latentgate_models.ops import SamplingRow, Span
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.outputs.choice import Choice
from latentgate_models.text.runner.model_runner import ModelRunner, ModelStep

ROWS = 16  # a step of this many rows takes about twice as long as one of a single row
LONGEST_NGRAM = 16


def draft_length(sequences: int) -> int:
    """The most for each sequence; none once the batch alone keeps the cores busy."""
    return max(ROWS // sequences - 2, 0)


class Proposer(Protocol):
    def propose(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        """Before scheduling: a draft of up to `most` tokens. `sequences` run in all."""

    def revise(self, step: ModelStep, choices: abc.Sequence[Choice]) -> ModelStep:
        """After scheduling: it may change or shorten drafts, in the spans and the sequences."""

    def follow(self) -> None:
        """After sampling, in a step that does not overlap the next."""
        return


@dataclass
class _DraftStats:
    """How a sequence's drafts have fared."""

    acceptance: float = 0.5  # a running mean of whether a draft's first token was right
    proposed: tuple[int, int] | None = None  # (position, token) of the last draft's first
    text: str = ""  # its tokens as characters, for `str.rfind`

    def update(self, tokens: list[int]) -> None:
        if self.proposed and self.proposed[0] < len(tokens):
            position, token = self.proposed
            self.acceptance += ((tokens[position] == token) - self.acceptance) / 8
        self.proposed = None
        self.text += "".join(map(chr, tokens[len(self.text) :]))


class NgramProposer(Proposer):
    """Prompt lookup: finds the sequence's ending earlier in itself, and proposes what followed."""

    def __init__(self) -> None:
        self._stats: WeakKeyDictionary[Sequence, _DraftStats] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        stats = self._stats.setdefault(sequence, _DraftStats())
        stats.update(sequence.tokens)
        text, after, matched = stats.text, 0, 0
        length = 1 if stats.acceptance > 0.3 else 2 if stats.acceptance > 0.1 else 4
        while length <= LONGEST_NGRAM and (at := text.rfind(text[-length:], 0, -1)) >= 0:
            after, matched, length = at + length, length, 2 * length
        if not matched:
            return []
        # The longer the match and the higher the acceptance, the further it is likely to hold.
        source, count = sequence.tokens[after : after + most], round(2 * matched * stats.acceptance)
        draft = [source[i % len(source)] for i in range(min(max(count, 1), most))]
        stats.proposed = len(text), draft[0]
        return draft

    def revise(self, step: ModelStep, choices: abc.Sequence[Choice]) -> ModelStep:
        return step


class DraftModelProposer(Proposer):
    """A small model follows every step, with the same block tables, and writes the drafts."""

    def __init__(self, runner: ModelRunner, vocabulary: int) -> None:
        self._runner, self._vocabulary = runner, vocabulary
        self._stats: WeakKeyDictionary[Sequence, _DraftStats] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        stats = self._stats.setdefault(sequence, _DraftStats())
        stats.update(sequence.tokens)
        trying_again = len(sequence.tokens) % 16 == 0
        return [0] * min(max(int(6 * stats.acceptance - 1), trying_again), most)

    def revise(self, step: ModelStep, choices: abc.Sequence[Choice]) -> ModelStep:
        self._read(step, [choice.sequence for choice in choices])
        pairs, ahead = list(zip(step.spans, choices, strict=True)), 0
        while pairs := [pair for pair in pairs if len(pair[1].sequence.draft) > ahead]:
            self._predict([choice.sequence for _, choice in pairs], ahead)
            rows = draft_sampling([choice for _, choice in pairs], ahead)
            for (span, choice), token in zip(pairs, self._runner.sample(rows)(), strict=True):
                sequence = choice.sequence
                sequence.draft[ahead] = span.tokens[1 + ahead] = max(token, 0)
                self._stats[sequence].proposed = sequence.computed, sequence.draft[0]
            ahead += 1
        return step

    def _read(self, step: ModelStep, sequences: list[Sequence]) -> None:
        spans = []
        for span, sequence in zip(step.spans, sequences, strict=True):
            start = max(span.start - 1, 0)  # the end of a draft that was wholly right is unread
            known = [t % self._vocabulary for t in sequence.tokens[start : sequence.computed]]
            spans.append(_span(sequence, known, start, bool(sequence.draft)))
        self._runner.forward(ModelStep(spans, step.copies))

    def _predict(self, sequences: list[Sequence], ahead: int) -> None:
        """Leaves a row of logits for each one's draft token of that number."""
        if ahead:
            spans = [_span(s, [s.draft[ahead - 1]], s.computed + ahead - 1, 1) for s in sequences]
            self._runner.forward(ModelStep(spans))


class MtpProposer(DraftModelProposer):
    """The checkpoint's head for multi-token prediction writes the drafts.

    At each position it reads the model's hidden state and the next token, so it follows a step once
    that has been sampled. Within a draft it reads its own hidden states instead.
    """

    def __init__(
        self, runner: ModelRunner, vocabulary: int, select: abc.Callable[[list[int], bool], None]
    ) -> None:
        """`select` is the head's."""
        super().__init__(runner, vocabulary)
        self._select = select
        self._step, self._sequences = ModelStep([]), list[Sequence]()
        self._rows: dict[Sequence, int] = {}  # of the hidden state that each would go on from

    def propose(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        return super().propose(sequence, most, sequences) if sequence in self._rows else []

    def follow(self) -> None:
        """Ended sequences count too: no one has their blocks yet, and the prefix cache may."""
        spans, rows, first, self._rows = [], list[int](), 0, {}
        for span, sequence in zip(self._step.spans, self._sequences, strict=True):
            # Where a draft was wrong, the sequence's tokens end.
            if known := sequence.tokens[span.start + 1 : span.start + 1 + len(span.tokens)]:
                known = [token % self._vocabulary for token in known]
                table, windows = span.block_table, span.window_table
                spans.append(Span(known, span.start, table, 0, window_table=windows))
                rows += range(first, first + len(known))
                self._rows[sequence] = rows[-1]
            first += len(span.tokens)
        if spans:
            self._select(rows, False)
            self._runner.forward(ModelStep(spans, self._step.copies))
        self._step, self._sequences = ModelStep([]), []

    def _read(self, step: ModelStep, sequences: list[Sequence]) -> None:
        self._step, self._sequences = step, sequences

    def _predict(self, sequences: list[Sequence], ahead: int) -> None:
        spans = []
        for each in sequences:
            token = each.draft[ahead - 1] if ahead else each.tokens[-1]
            spans.append(_span(each, [token], each.computed + ahead - 2, 1))
        self._select([self._rows[each] for each in sequences], ahead > 0)
        self._runner.forward(ModelStep(spans))
        self._rows = {each: row for row, each in enumerate(sequences)}


def draft_sampling(choices: abc.Sequence[Choice], ahead: int) -> list[SamplingRow]:
    """With the noise that the model will use, so that the two agree more often than by chance."""
    rows = (choice.sampler.row(row, ahead=ahead) for row, choice in enumerate(choices))
    return [row._replace(penalties=None) for row in rows]


def _span(sequence: Sequence, tokens: list[int], start: int, outputs: int) -> Span:
    return Span(tokens, start, sequence.block_table, outputs, window_table=sequence.window_table)
