"""The jobs inside a text engine, and the events that they have yet to hand over."""

from collections.abc import Callable

from latentgate_models.contract import Event, RequestError
from latentgate_models.ops import Score
from latentgate_models.text.choice import Choice
from latentgate_models.text.preparer import Generation

NO_TOKEN = (
    "No token could be chosen: the model's output is not a number, or `min_tokens` bars all that "
    "the schema allows."
)


class Roster:
    def __init__(self, start: Callable[[Choice], None], stop: Callable[[Choice], None]) -> None:
        """`start` and `stop` are each called once for every choice that needs the model."""
        self._start, self._stop = start, stop
        self._jobs: dict[str, Generation] = {}
        self._live: set[Choice] = set()
        self._events: list[tuple[str, Event]] = []

    def add(self, generation: Generation) -> None:
        self._jobs[generation.job_id] = generation
        self._events += [(generation.job_id, event) for event in generation.ready]
        for choice in generation.choices:
            if not choice.finish:
                self._live.add(choice)
                self._start(choice)
        self._end_if_finished(generation)

    def cancel(self, job_id: str) -> None:
        self._events = [pair for pair in self._events if pair[0] != job_id]
        self._forget(job_id)

    def emit(self, choice: Choice, event: Event) -> None:
        self._events.append((choice.job_id, event))

    def accept(self, choice: Choice, token: int | None, score: Score | None = None) -> bool:
        """Give a choice its next token, as `Ops.sample` returned it. True if it goes on."""
        if choice in self._live:
            try:
                if token == -1:
                    raise RequestError(NO_TOKEN, status=422)
                self.emit(choice, choice.accept(token, score))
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

    def _end_if_finished(self, generation: Generation) -> None:
        if all(choice.finish for choice in generation.choices):
            self._forget(generation.job_id)
            self._events.append((generation.job_id, generation.done()))

    def _forget(self, job_id: str) -> None:
        if generation := self._jobs.pop(job_id, None):
            for choice in generation.choices:
                self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        if choice in self._live:
            self._live.remove(choice)
            self._stop(choice)
