"""The base of every endpoint's response formatter."""

from collections.abc import Iterator, Sequence

import msgspec

from latentgate_models.contract import Event, Job
from latentgate_models.contract.value import Value


class Frame(msgspec.Struct):
    """One server-sent event."""

    data: object  # sent as JSON; a `str` is sent as it is
    name: str | None = None


class ResponseFormatter(Value):
    """An endpoint's format, with the request's options for it.

    It is stored with the job and keeps no state, so any gateway can present any part of any log.
    Its `job` has only the request's numbers and names: lists, files and long strings are empty.
    """

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        """What a stream sends for one event other than `Failed`."""
        raise NotImplementedError

    def full_body(self, job: Job, log: Sequence[Event]) -> object:
        """The body for a log that ends in `Done`."""
        raise NotImplementedError
