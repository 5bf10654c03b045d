"""A worker's leases: their renewal, release and expiry."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from latentgate.broker.health import LEASE_TTL
from latentgate.broker.transport import LeaseToken, Transport
from latentgate_models.contract import Event, Job

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Lease:
    """A job that this worker holds."""

    job: Job
    lease_token: LeaseToken
    crashes: int  # workers that died on it since its log last grew
    written: int
    refusals: dict[str, str] = field(default_factory=dict)  # of other workers, by fingerprint
    log: list[Event] = field(default_factory=list)  # what earlier holders wrote
    unwritten: list[Event] = field(default_factory=list)
    urgent: bool = False  # one of them must not wait for the rest
    # Set once it may write no more: it ended, was cancelled, or went to another worker.
    closed: bool = False


class Leases:
    """The open leases of one worker. Several threads use it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._by_token: dict[str, Lease] = {}

    def __len__(self) -> int:
        return len(self._by_token)

    def snapshot(self) -> list[Lease]:
        return list(self._by_token.values())

    def add(self, lease: Lease) -> None:
        self._by_token[lease.lease_token.token] = lease

    def renew(self) -> None:
        """Extend every lease. One that is refused has ended or expired, and is closed."""
        lease_tokens = [lease.lease_token for lease in self.snapshot()]
        self.close(self._transport.renew(lease_tokens, LEASE_TTL))

    def release(self, leases: Iterable[Lease], crashed: bool) -> None:
        """Requeue jobs. The leases are closed even if the transport does not answer."""
        lease_tokens = [lease.lease_token for lease in leases]
        self.close(lease_token.token for lease_token in lease_tokens)
        self._transport.release(lease_tokens, crashed)

    def requeue_expired(self, queue: str) -> None:
        """Requeue the jobs of any worker that has stopped renewing."""
        if count := self._transport.requeue_expired(queue):
            logger.warning("requeued %d jobs of a worker that fell silent", count)

    def close(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            if lease := self._by_token.pop(token, None):
                lease.closed = True
