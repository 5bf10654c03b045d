"""The engine for autoregressive text. A step is: schedule, run the model, sample."""

from collections.abc import Iterator
from collections.abc import Sequence as Series
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from latentgate_models.contract import Card, Event, Job, RequestError
from latentgate_models.ops import Ops, Score, Span
from latentgate_models.text.choice import Choice
from latentgate_models.text.model import Model
from latentgate_models.text.preparer import Generation, Preparer
from latentgate_models.text.scheduler import Chunk, Scheduler, Sequence
from latentgate_models.text.speculation import Drafter, spare_rows

NO_TOKEN = (
    "No token could be chosen: the model's output is not a number, or `min_tokens` bars all that "
    "the schema allows."
)


class Turn(NamedTuple):
    """A choice, and the row of logits that its next token comes from."""

    choice: Choice
    row: int


class TextEngine:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        preparer: Preparer,
        scheduler: Scheduler,
        drafter: Drafter | None = None,
    ) -> None:
        self.card = Card(
            "text", scheduler.max_sequences, preparer.context_length, preparer.adapters
        )
        self.model, self.preparer, self.scheduler = model, preparer, scheduler
        self._ops, self._drafter = ops, drafter
        self._jobs: dict[str, Generation] = {}
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones
        self._events: list[tuple[str, Event]] = []

    def prepare(self, job: Job, log: Series[Event]) -> Generation:
        return self.preparer.prepare(job, log)

    def add(self, generation: Generation) -> None:
        self._jobs[generation.job_id] = generation
        self._events += [(generation.job_id, event) for event in generation.ready]
        for choice in generation.choices:
            if not choice.finish:
                self._choices[choice.sequence] = choice
                self.scheduler.add(choice.sequence)
        self._end_if_finished(generation)

    def cancel(self, job_id: str) -> None:
        self._events = [pair for pair in self._events if pair[0] != job_id]
        self._forget(job_id)

    def room(self) -> int:
        return self.scheduler.room()

    def gauges(self) -> dict[str, float]:
        pages = self.scheduler.pages
        return {
            "kv_cache_usage": 1 - pages.available / pages.count,
            "preemptions_total": self.scheduler.preemptions,
            "sequences": len(self.scheduler.running),
        }

    def step(self) -> list[tuple[str, Event]]:
        if self._choices:
            try:
                turns, logits = self._forward()
            except BaseException:
                self.scheduler.pages.forget()  # some were published and never filled
                raise
            while turns:
                turns = self._sample(turns, logits)
        events, self._events = self._events, []
        return events

    def _forward(self) -> tuple[list[Turn], Tensor]:
        if self._drafter:
            self._draft(self._drafter)
        step = self.scheduler.schedule()
        step.chunks.sort(key=lambda chunk: self._choices[chunk.sequence].adapter or "")
        choices = [self._choices[chunk.sequence] for chunk in step.chunks]
        if self._drafter:
            self._drafter.revise(step, choices)
        spans = [
            Span(chunk.tokens, chunk.start, chunk.sequence.pages, chunk.outputs, choice.adapter)
            for chunk, choice in zip(step.chunks, choices, strict=True)
        ]
        logits, turns, end = self.model.forward(spans, step.copies), [], 0
        for chunk, choice in zip(step.chunks, choices, strict=True):
            sequence, end = chunk.sequence, end + chunk.outputs
            if sequence.scoring is not None:
                self._score_prompt(choice, chunk, logits, end - chunk.outputs)
            if sequence.computed == len(sequence.tokens) and not choice.finish:
                turns.append(Turn(choice, end - 1 - len(sequence.draft)))
        return turns, logits

    def _draft(self, drafter: Drafter) -> None:
        spare = 0 if self.scheduler.waiting else spare_rows(len(self._choices))
        for sequence, choice in self._choices.items():
            most = min(spare, choice.limit - choice.generated - 1)
            decoding = choice.generated and sequence.computed == len(sequence.tokens) - 1
            sequence.draft = drafter.propose(sequence, most) if most > 0 and decoding else []

    def _sample(self, turns: list[Turn], logits: Tensor) -> list[Turn]:
        """Give each choice a token. Returns those whose draft guessed it, and so have another row."""
        draws = {}
        for turn in turns:
            with self._failing_alone(turn.choice):
                draws[turn] = turn.choice.draw(turn.row)
        picked = dict(zip(draws, self._ops.sample(logits, list(draws.values())), strict=True))
        scores, following = self._scores(picked, logits), []
        for turn, token in picked.items():
            choice, sequence = turn.choice, turn.choice.sequence
            if sequence not in self._choices:  # another choice of its job has failed
                continue
            with self._failing_alone(choice):
                if token < 0:
                    raise RequestError(NO_TOKEN, status=422)
                self._accept(choice, token, scores.get(turn))
                if sequence.draft and sequence.draft.pop(0) == token:
                    sequence.computed += 1
                    following.append(Turn(choice, turn.row + 1))
        return following

    def _scores(self, picked: dict[Turn, int], logits: Tensor) -> dict[Turn, Score]:
        asking = [t for t in picked if t.choice.request.logprobs is not None and picked[t] >= 0]
        if not asking:
            return {}
        top = max(turn.choice.request.logprobs or 0 for turn in asking)
        scores = self._ops.score(logits, [t.row for t in asking], [picked[t] for t in asking], top)
        return dict(zip(asking, scores, strict=True))

    def _score_prompt(self, choice: Choice, chunk: Chunk, logits: Tensor, first_row: int) -> None:
        """Each position's logits score the prompt token after it."""
        sequence, echo = chunk.sequence, choice.echo
        assert echo and sequence.scoring is not None
        if not echo.logprobs:
            choice.offset = 0
            echo.logprobs.append(choice.describe(sequence.tokens[0], None))
        tokens = sequence.tokens[sequence.scoring + 1 : sequence.computed + 1]
        rows = list(range(first_row, first_row + len(tokens)))
        scores = self._ops.score(logits, rows, tokens, choice.request.logprobs or 0)
        echo.logprobs += map(choice.describe, tokens, scores)
        sequence.scoring += len(tokens)
        if sequence.computed == len(sequence.tokens):
            sequence.scoring, choice.offset = None, len(echo.text)
            self._events.append((choice.job_id, echo))
            if not choice.limit:
                self._accept(choice, None, None)

    def _accept(self, choice: Choice, token: int | None, score: Score | None) -> None:
        self._events.append((choice.job_id, choice.accept(token, score)))
        if choice.finish:
            self._retire(choice)
            self._end_if_finished(self._jobs[choice.job_id])

    @contextmanager
    def _failing_alone(self, choice: Choice) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if choice.job_id in self._jobs:
                self._forget(choice.job_id)
                self._events.append((choice.job_id, error.failure))

    def _end_if_finished(self, generation: Generation) -> None:
        if all(choice.finish for choice in generation.choices):
            self._forget(generation.job_id)
            self._events.append((generation.job_id, generation.done()))

    def _forget(self, job_id: str) -> None:
        if generation := self._jobs.pop(job_id, None):
            for choice in generation.choices:
                self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
