"""The output processor: turns sampled tokens into events, and ends finished jobs."""

from collections.abc import Callable

from latentgate_models.contract import Event, RequestError
from latentgate_models.ops import Logprobs
from latentgate_models.text.inputs.processor import PreparedRequest
from latentgate_models.text.outputs.choice import Choice

NO_TOKEN = (
    "No token could be chosen: the model's output is not a number, or `min_tokens` bars all that "
    "the schema allows."
)


class OutputProcessor:
    def __init__(self, start: Callable[[Choice], None], stop: Callable[[Choice], None]) -> None:
        """`start` and `stop` are each called once for every choice that needs the model."""
        self._start, self._stop = start, stop
        self._jobs: dict[str, PreparedRequest] = {}
        self._live: set[Choice] = set()
        self._events: list[tuple[str, Event]] = []

    def add(self, prepared: PreparedRequest) -> None:
        self._jobs[prepared.job_id] = prepared
        self._events += [(prepared.job_id, event) for event in prepared.ready]
        for choice in prepared.choices:
            if not choice.finish:
                self._live.add(choice)
                self._start(choice)
        self._end_if_finished(prepared)

    def cancel(self, job_id: str) -> None:
        self._events = [pair for pair in self._events if pair[0] != job_id]
        self._forget(job_id)

    def emit(self, choice: Choice, event: Event) -> None:
        self._events.append((choice.job_id, event))

    def accept(self, choice: Choice, token: int | None, logprobs: Logprobs | None = None) -> bool:
        """Give a choice its next token, as `Ops.sample` returned it. True if it goes on."""
        if choice in self._live:
            try:
                if token == -1:
                    raise RequestError(NO_TOKEN, status=422)
                self.emit(choice, choice.accept(token, logprobs))
                if choice.finish:
                    self._retire(choice)
                    self._end_if_finished(self._jobs[choice.job_id])
            except RequestError as error:
                self.fail(choice, error)
        return choice in self._live

    def fail(self, choice: Choice, error: RequestError) -> None:
        """End the choice's job, and no other."""
        if choice.job_id in self._jobs:
            self._forget(choice.job_id)
            self.emit(choice, error.failure)

    def drain(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def _end_if_finished(self, prepared: PreparedRequest) -> None:
        if all(choice.finish for choice in prepared.choices):
            self._forget(prepared.job_id)
            self._events.append((prepared.job_id, prepared.done()))

    def _forget(self, job_id: str) -> None:
        if prepared := self._jobs.pop(job_id, None):
            for choice in prepared.choices:
                self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        if choice in self._live:
            self._live.remove(choice)
            self._stop(choice)
