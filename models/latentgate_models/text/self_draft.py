"""A model drafts for itself, with a 4-bit copy of its weights that is read in a third of the time.

The copy runs on the model's own KV cache, so it never reads a prompt. What it stores there is for
the positions that the verifying pass computes next, and that pass overwrites it.
"""

import logging
import math
from collections import abc
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from weakref import WeakKeyDictionary

from latentgate_models.ops import DraftOps, Span
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.models.kv_cache import dry_span
from latentgate_models.text.outputs.choice import Choice
from latentgate_models.text.runner.model_runner import ModelRunner, ModelStep
from latentgate_models.text.speculation import ROWS, NgramProposer, Proposer, draft_sampling

logger = logging.getLogger(__name__)

LONGEST = 7
LONG_LOOKUP = 4  # tokens; a prompt lookup that is sure of as many is better, as it costs nothing
# A token is accepted about as often as this power of the probability that the copy gives it.
SHARPNESS = 0.35
SLOWEST = 0.65  # of a plain pass's time; a copy that measures slower is dropped
FASTEST = 0.25  # less is a busy machine's noise, and would make every draft too long
RETRY = 32  # tokens, after which a sequence whose drafts do not pay tries another


@dataclass
class _Record:
    """Running means for a sequence's first draft tokens."""

    accepted: float = 0.8
    expected: float = 0.8  # from their probabilities
    last: tuple[int, int, float] | None = None  # position, token, expected acceptance
    wanted: bool = False  # this step's draft is to come from the copy

    def update(self, tokens: list[int]) -> None:
        if self.last and self.last[0] < len(tokens):
            position, token, expected = self.last
            self.accepted += ((tokens[position] == token) - self.accepted) / 16
            self.expected += (expected - self.expected) / 16
        self.last = None

    def chance(self, logprob: float) -> float:
        return min(math.exp(SHARPNESS * logprob) * self.accepted / self.expected, 1)


class SelfDraftProposer(Proposer):
    def __init__(self, runner: ModelRunner, ops: DraftOps, cost: float) -> None:
        """`cost` is the time of the copy's pass over one row, against the model's."""
        self._runner, self._ops, self._cost = runner, ops, cost
        self._lookup = NgramProposer()
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        record = self._records.setdefault(sequence, _Record())
        record.update(sequence.tokens)
        found = self._lookup.propose(sequence, most, sequences)
        pays = self._least_chance(record, sequences) < 1 or sequence.length % RETRY == 0
        record.wanted = pays and len(found) < min(LONG_LOOKUP, most + 1)
        return [0] * min(most, LONGEST) if record.wanted else found

    def revise(self, step: ModelStep, choices: abc.Sequence[Choice]) -> ModelStep:
        """A draft ends where its next token is too unlikely to be reached and accepted."""
        sequences, spans, copies = [c.sequence for c in choices], list(step.spans), step.copies
        chances = {i: 1.0 for i, s in enumerate(sequences) if s.draft and self._records[s].wanted}
        ahead = 0
        while chances:
            last = [_next_row(spans[i], ahead) for i in chances]
            with self._ops.drafting():
                self._runner.forward(ModelStep(last, copies))
            sampling = draft_sampling([choices[i] for i in chances], ahead)
            tokens = [max(token, 0) for token in self._runner.sample(sampling)()]
            logprobs = self._runner.logprobs(list(range(len(tokens))), tokens, 0)
            copies, ahead = (), ahead + 1
            for i, token, (logprob, _) in zip(list(chances), tokens, logprobs, strict=True):
                sequence, span, record = sequences[i], spans[i], self._records[sequences[i]]
                logprob = logprob if math.isfinite(logprob) else -99.0
                sequence.draft[ahead - 1] = span.tokens[ahead] = token
                if ahead == 1:
                    record.last = sequence.computed, token, math.exp(SHARPNESS * logprob)
                chances[i] *= record.chance(logprob)
                least = self._least_chance(record, len(spans))
                if ahead == len(sequence.draft) or chances[i] < least:
                    del chances[i], sequence.draft[ahead:]
                    spans[i] = span._replace(tokens=span.tokens[: 1 + ahead], outputs=1 + ahead)
        return step._replace(spans=spans, copies=copies)

    def _least_chance(self, record: _Record, sequences: int) -> float:
        """How likely a draft must be to hold, for a further token of it to be worth its time."""
        rate = record.accepted
        step, token = 1 + (sequences - 1) / ROWS, self._cost + (2 * sequences - 1) / ROWS
        lengths = range(LONGEST + 1)
        best = max(sum(rate**i for i in range(n + 1)) / (step + n * token) for n in lengths)
        return token * best / max(rate, 0.01)


def self_draft(runner: ModelRunner, ops: DraftOps, cache: CacheSize) -> SelfDraftProposer | None:
    """Makes the copy where memory allows, and keeps it if it is faster. The cache must be empty."""
    if cache.states or not ops.can_draft():  # a draft would change recurrent state
        return None
    step = ModelStep([dry_span(Span([0], 0, [0], 1), cache)])

    def seconds(drafting: bool) -> float:
        start = perf_counter()
        with ops.drafting() if drafting else nullcontext():
            runner.forward(step)
        return perf_counter() - start

    plain, draft = map(min, zip(*((seconds(False), seconds(True)) for _ in range(7)), strict=True))
    if draft > SLOWEST * plain:
        ops.drop_draft()
        return None
    logger.info("a 4-bit copy drafts tokens, in %.0f%% of the model's time", 100 * draft / plain)
    return SelfDraftProposer(runner, ops, max(draft / plain, FASTEST))


def _next_row(span: Span, ahead: int) -> Span:
    return span._replace(tokens=[span.tokens[ahead]], start=span.start + ahead, outputs=1)
