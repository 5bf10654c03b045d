"""The engine for autoregressive text. A step is: schedule, run the model, sample."""

from collections import abc
from typing import NamedTuple

from latentgate_models.contract import Event, Job, ModelInfo, RequestError
from latentgate_models.contract.text import TextRequest
from latentgate_models.ops import Logprobs, SamplingRow, Span, StateSlots
from latentgate_models.text.core.long_rope import LongRope
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.inputs.processor import InputProcessor, PreparedRequest
from latentgate_models.text.outputs.choice import Choice
from latentgate_models.text.outputs.processor import OutputProcessor
from latentgate_models.text.runner.model_runner import ModelRunner, ModelStep
from latentgate_models.text.speculation import Proposer, draft_length

Rows = dict[Choice, int]  # the row of logits that each choice's next token comes from


class PendingSample(NamedTuple):
    """Tokens that the runner is still sampling."""

    choices: list[Choice]
    tokens: abc.Callable[[], list[int]]


class TextEngine:
    def __init__(
        self,
        runner: ModelRunner,
        inputs: InputProcessor,
        scheduler: Scheduler,
        proposer: Proposer | None = None,
        long_rope: LongRope | None = None,
    ) -> None:
        """With a runner that overlaps, the `proposer` must need no model."""
        self.info = ModelInfo(
            "text",
            scheduler.max_sequences,
            inputs.context_length,
            inputs.adapters,
            image_refusal=inputs.image_refusal,
        )
        self.runner, self.inputs, self.scheduler = runner, inputs, scheduler
        self._proposer, self._long_rope = proposer, long_rope
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones
        self._outputs = OutputProcessor(self._start, self._stop)
        self._pending: PendingSample | None = None

    def prepare(self, job: Job, log: abc.Sequence[Event]) -> PreparedRequest:
        for name in "suffix", "num_inference_steps":
            if isinstance(job.request, TextRequest) and getattr(job.request, name):
                raise RequestError(f"`{name}` is for diffusion models: leave it out.", name)
        prepared = self.inputs.prepare(job, log)
        fits = self.scheduler.fits
        if not all(fits(each.sequence, each.limit - each.generated) for each in prepared.choices):
            message = "An image takes more of the KV cache than there is: raise --kv-cache-mb."
            raise RequestError(message, "messages")
        for choice in prepared.choices if self.runner.invariant_kernels else ():
            if job.seeded or choice.sampler.greedy:
                # Blocks that the other kernels filled would bring their rounding along.
                choice.sequence.invariant = True
                choice.sequence.cache_salt += "invariant"
        return prepared

    def add(self, prepared: PreparedRequest) -> None:
        self._outputs.add(prepared)

    def cancel(self, job_id: str) -> None:
        self._outputs.cancel(job_id)

    def room(self) -> int:
        return self.scheduler.room()

    def backlogged(self) -> set[str]:
        return self.scheduler.backlogged()

    def gauges(self) -> dict[str, float]:
        pools = self.scheduler.cache.pools
        return {
            "kv_cache_usage": max(1 - pool.available / pool.count for pool in pools),
            "preemptions_total": self.scheduler.preemptions,
            "sequences": len(self.scheduler.running),
        }

    def step(self) -> list[tuple[str, Event]]:
        if self._choices:
            try:
                self._advance()
            except BaseException:
                self.scheduler.cache.reset_prefix_cache()  # some were cached and never filled
                raise
        return self._outputs.drain()

    def _advance(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            rows = self._forward_ahead(pending)
        else:
            self._propose()
            if self._long_rope:
                for sequence in self._choices:
                    self._long_rope.before_step(sequence, self.scheduler)
            rows = self._forward({})
        if not self._can_overlap(rows):
            while rows:
                rows = self._sample(rows)
            if self._proposer:
                self._proposer.follow()
        elif sampling := self._sampling_rows(rows):
            tokens = self.runner.sample(list(sampling.values()))
            self._pending = PendingSample(list(sampling), tokens)

    def _start(self, choice: Choice) -> None:
        self._choices[choice.sequence] = choice
        if self._long_rope:
            self._long_rope.add(choice.sequence)
        self.scheduler.add(choice.sequence)

    def _stop(self, choice: Choice) -> None:
        del self._choices[choice.sequence]
        self.scheduler.remove(choice.sequence)

    def _propose(self) -> None:
        if not self._proposer:
            return
        count, propose = len(self._choices), self._proposer.propose
        length = 0 if self.scheduler.waiting else draft_length(count)
        for sequence, choice in self._choices.items():
            most = min(length, choice.limit - choice.generated - 1)
            decoding = choice.generated and sequence.computed == sequence.length - 1
            sequence.draft = propose(sequence, most, count) if most > 0 and decoding else []

    def _forward(self, pending: dict[Sequence, int]) -> Rows:
        """`pending` has each placeholder's place in the last sample."""
        step = self.scheduler.schedule()
        if not step.chunks:
            return {}
        step.chunks.sort(key=lambda chunk: self._choices[chunk.sequence].adapter or "")
        choices = [self._choices[chunk.sequence] for chunk in step.chunks]
        spans, placeholders = [], {}
        for i, (sequence, start, tokens, outputs) in enumerate(step.chunks):
            state = StateSlots(*step.states[sequence]) if step.states else None
            table, windows, adapter = (
                sequence.block_table,
                sequence.window_table,
                choices[i].adapter,
            )
            long = bool(self._long_rope and self._long_rope.is_long(sequence))
            span = Span(
                tokens, start, table, outputs, adapter, windows, state, long, sequence.invariant
            )
            spans.append(span._replace(images=choices[i].images) if choices[i].images else span)
            if sequence.computed > len(sequence.tokens):
                placeholders[i] = pending[sequence]
        model_step = ModelStep(spans, step.copies, placeholders)
        if self._proposer:
            model_step = self._proposer.revise(model_step, choices)
        self.runner.forward(model_step)
        rows, end = {}, 0
        for span, choice in zip(model_step.spans, choices, strict=True):
            sequence, end = choice.sequence, end + span.outputs
            if sequence.logprobs_from is not None and sequence in self._choices:
                try:
                    self._prompt_logprobs(choice, end - span.outputs)
                except RequestError as error:
                    self._outputs.fail(choice, error)
            if sequence.computed == sequence.length and not choice.finish:
                rows[choice] = end - 1 - len(sequence.draft)
        return rows

    def _forward_ahead(self, pending: PendingSample) -> Rows:
        """Launch the next step with placeholders, and only then read the pending tokens."""
        for choice in pending.choices:
            if choice.generated + 1 == choice.limit:
                self.scheduler.remove(choice.sequence)  # its last token needs no row
            choice.sequence.placeholders = 1
        try:
            rows = self._forward({choice.sequence: i for i, choice in enumerate(pending.choices)})
        finally:
            for choice in pending.choices:
                choice.sequence.placeholders = 0
        for choice, token in zip(pending.choices, pending.tokens(), strict=True):
            self._outputs.accept(choice, token)
        return {choice: row for choice, row in rows.items() if choice.sequence in self._choices}

    def _can_overlap(self, rows: Rows) -> bool:
        """Logprobs and drafts need the logits after the token is known, and the next step would
        overwrite them. A confident draft is also worth more than the overlap."""
        if not self.runner.overlaps:
            return False
        if any(choice.request.logprobs is not None or choice.sequence.draft for choice in rows):
            return False
        if not (self._proposer and rows and draft_length(len(self._choices))):
            return True
        return all(len(self._proposer.propose(c.sequence, 2, len(rows))) < 2 for c in rows)

    def _sample(self, rows: Rows) -> Rows:
        """Give each choice a token. Those whose draft had the same go on to their next row."""
        sampling = self._sampling_rows(rows)
        tokens = self.runner.sample(list(sampling.values()))() if sampling else []
        sampled = dict(zip(sampling, tokens, strict=True))
        logprobs, following = self._logprobs(rows, sampled), {}
        for choice, token in sampled.items():
            sequence = choice.sequence
            goes_on = self._outputs.accept(choice, token, logprobs.get(choice))
            if goes_on and sequence.draft and sequence.draft.pop(0) == token:
                sequence.computed += 1
                following[choice] = rows[choice] + 1
        return following

    def _sampling_rows(self, rows: Rows) -> dict[Choice, SamplingRow]:
        sampling = {}
        for choice, row in rows.items():
            try:
                sampling[choice] = choice.sampling_row(row)
            except RequestError as error:
                self._outputs.fail(choice, error)
        return sampling

    def _logprobs(self, rows: Rows, sampled: dict[Choice, int]) -> dict[Choice, Logprobs]:
        asking = [c for c in sampled if c.request.logprobs is not None and sampled[c] >= 0]
        if not asking:
            return {}
        top = max(choice.request.logprobs or 0 for choice in asking)
        found = self.runner.logprobs([rows[c] for c in asking], [sampled[c] for c in asking], top)
        return dict(zip(asking, found, strict=True))

    def _prompt_logprobs(self, choice: Choice, first_row: int) -> None:
        """Each position's logits give the logprob of the prompt token after it."""
        sequence, echo = choice.sequence, choice.echo
        assert echo and sequence.logprobs_from is not None
        tokens = sequence.tokens[sequence.logprobs_from + 1 : sequence.computed + 1]
        rows = list(range(first_row, first_row + len(tokens)))
        logprobs = self.runner.logprobs(rows, tokens, choice.prompt_alternatives)
        choice.score_prompt(tokens, logprobs)
        sequence.logprobs_from += len(tokens)
        if sequence.computed == len(sequence.tokens):
            sequence.logprobs_from, choice.offset = None, len(echo.text)
            self._outputs.emit(choice, echo)
            if not choice.limit:
                self._outputs.accept(choice, None)
