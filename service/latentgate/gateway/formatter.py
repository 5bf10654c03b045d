"""The base of every endpoint's response formatter."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

import msgspec

from latentgate.gateway.errors import error_body
from latentgate_models.contract import Event, Failed, Job
from latentgate_models.contract.value import Value


class Frame(msgspec.Struct):
    """One server-sent event."""

    data: object  # sent as JSON; a `str` is sent as it is
    name: str | None = None


FrameStream = Callable[[Event], Iterable[Frame]]  # is given a log's events in order


class ResponseFormatter(Value):
    """An endpoint's format, with the request's options for it.

    It is stored with the job and keeps no state, so any gateway can present any part of any log.
    Its `job` has only the request's numbers and names: lists, files and long strings are empty.
    """

    stateful: ClassVar[bool] = False  # its stream must see the log from the start, even to resume

    def stream(self, job: Job) -> FrameStream:
        return lambda event: (
            [Frame(error_body(event))] if isinstance(event, Failed) else self.frames(job, event)
        )

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        """What a stream sends for one event other than `Failed`."""
        raise NotImplementedError

    def full_body(self, job: Job, log: Sequence[Event]) -> object:
        """The body for a log that ends in `Done`."""
        raise NotImplementedError
