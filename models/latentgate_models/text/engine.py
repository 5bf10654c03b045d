"""The engine for autoregressive text. A step is: schedule, run the model, sample."""

from collections.abc import Sequence as Series
from typing import NamedTuple

from torch import Tensor

from latentgate_models.contract import Card, Event, Job, RequestError
from latentgate_models.contract.text import TextRequest
from latentgate_models.ops import Draw, Ops, Score, Span
from latentgate_models.text.choice import Choice
from latentgate_models.text.model import Model
from latentgate_models.text.preparer import Generation, Preparer
from latentgate_models.text.roster import Roster
from latentgate_models.text.scheduler import Chunk, Scheduler, Sequence
from latentgate_models.text.speculation import Drafter, spare_rows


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
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones
        self._roster = Roster(self._start, self._stop)

    def prepare(self, job: Job, log: Series[Event]) -> Generation:
        for name in "suffix", "num_inference_steps":
            if isinstance(job.request, TextRequest) and getattr(job.request, name):
                raise RequestError(f"`{name}` is for diffusion models: leave it out.", name)
        return self.preparer.prepare(job, log)

    def add(self, generation: Generation) -> None:
        self._roster.add(generation)

    def cancel(self, job_id: str) -> None:
        self._roster.cancel(job_id)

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
                self._advance()
            except BaseException:
                self.scheduler.pages.forget()  # some were published and never filled
                raise
        return self._roster.drain()

    def _advance(self) -> None:
        turns, logits = self._forward()
        while turns:
            turns = self._sample(turns, logits)

    def _start(self, choice: Choice) -> None:
        self._choices[choice.sequence] = choice
        self.scheduler.add(choice.sequence)

    def _stop(self, choice: Choice) -> None:
        del self._choices[choice.sequence]
        self.scheduler.remove(choice.sequence)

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
            if sequence.scoring is not None and sequence in self._choices:
                try:
                    self._score_prompt(choice, chunk, logits, end - chunk.outputs)
                except RequestError as error:
                    self._roster.fail(choice, error)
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
        """Give each choice a token. Those whose draft guessed it have another turn."""
        draws = self._draws(turns)
        picked = dict(zip(draws, self._ops.sample(logits, list(draws.values())), strict=True))
        scores, following = self._scores(picked, logits), []
        for turn, token in picked.items():
            sequence = turn.choice.sequence
            goes_on = self._roster.accept(turn.choice, token, scores.get(turn))
            if goes_on and sequence.draft and sequence.draft.pop(0) == token:
                sequence.computed += 1
                following.append(Turn(turn.choice, turn.row + 1))
        return following

    def _draws(self, turns: list[Turn]) -> dict[Turn, Draw]:
        draws = {}
        for turn in turns:
            try:
                draws[turn] = turn.choice.draw(turn.row)
            except RequestError as error:
                self._roster.fail(turn.choice, error)
        return draws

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
            choice.begin_echo()
        tokens = sequence.tokens[sequence.scoring + 1 : sequence.computed + 1]
        rows = list(range(first_row, first_row + len(tokens)))
        scores = self._ops.score(logits, rows, tokens, choice.request.logprobs or 0)
        echo.logprobs += map(choice.describe, tokens, scores)
        sequence.scoring += len(tokens)
        if sequence.computed == len(sequence.tokens):
            sequence.scoring, choice.offset = None, len(echo.text)
            self._roster.emit(choice, echo)
            if not choice.limit:
                self._roster.accept(choice, None)
