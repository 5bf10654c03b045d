"""A worker's side of the broker: it claims jobs, keeps their leases and writes their events.

Writing and heartbeats have their own thread, so a long step never costs a lease.
"""

import logging
import math
import os
import secrets
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, sleep

import msgspec

from latentgate.broker import wire
from latentgate.broker.health import HEARTBEAT, LEASE, Health
from latentgate.broker.transport import LIGHT, Entries, Hold, Transport, UnavailableError, arrivals
from latentgate.logs import about
from latentgate_models.contract import Event, Failed, Job, Last, ModelInfo
from latentgate_models.contract.text import Delta

logger = logging.getLogger(__name__)

# Each write wakes Redis, a gateway and a client, which may share the kernels' cores. So tokens
# between a job's first and last travel together: for 20 ms, and longer as more jobs run.
GATHER, GATHER_EACH, GATHER_MOST = 0.02, 0.0025, 0.06
REPLAY_PAGE = 4096  # events. A log of millions in one read would outlast Redis's timeout.


@dataclass(eq=False)
class Lease:
    """A job that this worker holds."""

    job: Job
    hold: Hold
    crashes: int  # workers that died on it since its log last grew
    written: int
    log: list[Event] = field(default_factory=list)  # what earlier holders wrote
    unwritten: list[Event] = field(default_factory=list)
    urgent: bool = False  # one of them must not wait for the rest
    # Set once it may write no more: it ended, was cancelled, or went to another worker.
    closed: bool = False


class Courier:
    def __init__(self, transport: Transport, model: str, card: ModelInfo) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}"
        self.health = Health()
        self._transport, self.model, self._card = transport, model, card
        self._leases: dict[str, Lease] = {}  # by token
        self._urgent = threading.Event()
        self._claiming = threading.Lock()
        self._stopped = False
        self._cursor = "0"
        self._share = 1.0  # this worker's part of the model's whole capacity

    def run(self) -> None:
        beat_at = gathered_at = 0.0
        while not self._stopped:
            self._urgent.clear()
            leases = list(self._leases.values())
            if monotonic() >= gathered_at:
                gathered_at = monotonic() + min(GATHER + GATHER_EACH * len(leases), GATHER_MOST)
            else:  # in a large batch some job is always starting or ending
                leases = [lease for lease in leases if lease.urgent]
            with self.health.probe():
                self._write(leases)
                if monotonic() >= beat_at or not self.health.up:
                    self._beat()
                    beat_at = monotonic() + HEARTBEAT
            busy = self._leases and self.health.up
            self._urgent.wait(gathered_at - monotonic() if busy else HEARTBEAT / 4)

    def claim(self) -> Lease:
        """Block until there is a job for this worker."""
        passed_over = False
        while True:
            try:
                if (passed_over or self._under_share()) and (lease := self._claim()):
                    return lease
                self._cursor, arrived = self._transport.wait(
                    arrivals(self.model), self._cursor, HEARTBEAT / 4
                )
                passed_over = not arrived  # whoever should have taken what waits has not
            except UnavailableError:
                sleep(HEARTBEAT / 4)

    def claim_light(self) -> Lease | None:
        """A job that needs no room in the batch, if one is waiting."""
        with suppress(UnavailableError):
            return self._claim(LIGHT) if self.health.up else None
        return None

    def publish(self, lease: Lease, event: Event) -> None:
        if isinstance(event, Last):
            status = event.status if isinstance(event, Failed) else 200
            logger.info("job finished", extra=about(lease.job, status=status))
        lease.unwritten.append(event)
        if not isinstance(event, Delta) or lease.written < 2:  # `Started`, then the first token
            lease.urgent = True
            self._urgent.set()

    def release(self, leases: Iterable[Lease], blame: bool) -> None:
        """Hand jobs back. Their unwritten events are dropped, and the next holder redoes them."""
        holds = [lease.hold for lease in leases]
        self._close(hold.token for hold in holds)
        with self.health.probe():  # failing that, the leases run out
            self._transport.release(holds, blame)

    def stop(self) -> None:
        """Returns once every job is handed back, whichever thread asked first."""
        with self._claiming:
            if self._stopped:
                return
            self._stopped = True
            self.release(list(self._leases.values()), blame=False)
            with self.health.probe():
                self._announce(ttl=0)

    def _under_share(self) -> bool:
        """Taking only up to its share of all open jobs spreads them by capacity."""
        if self._share >= 1:
            return True
        waiting, held = self._transport.backlog(self.model)
        return len(self._leases) < math.ceil((waiting + held) * self._share)

    def _claim(self, prefix: str = "") -> Lease | None:
        token = secrets.token_hex(8)
        with self._claiming:
            if self._stopped:
                return None
            if not (claim := self._transport.claim(self.model, token, LEASE, prefix)):
                return None
            try:
                job = wire.decode_job(claim.job)
            except msgspec.DecodeError:
                self._end_unreadable(claim.id)
                return None
            lease = Lease(job, Hold(job.id, token), claim.crashes, claim.logged)
            self._leases[token] = lease
        try:
            self._read_log(lease)
        except UnavailableError:
            self.release([lease], blame=False)
            raise
        except msgspec.DecodeError:
            self._close([token])
            self._end_unreadable(job.id)
            return None
        logger.info("job claimed", extra=about(job, replayed=claim.logged, crashes=claim.crashes))
        return None if lease.closed else lease

    def _read_log(self, lease: Lease) -> None:
        """Heartbeats keep the lease meanwhile."""
        while not lease.closed and (left := lease.written - len(lease.log)):
            [page] = self._transport.read([(lease.job.id, len(lease.log))], min(left, REPLAY_PAGE))
            if page:
                lease.log += map(wire.decode_event, page)
            else:  # the job is gone
                self._close([lease.hold.token])

    def _end_unreadable(self, job_id: str) -> None:
        """Left in the queue, it would end every worker in turn."""
        self._transport.end(job_id, wire.encode(wire.UNREADABLE))

    def _write(self, leases: list[Lease]) -> None:
        for lease in leases:
            lease.urgent = False
        fresh = [(lease, lease.unwritten[:]) for lease in leases if lease.unwritten]
        if not fresh:
            return
        batch = [
            Entries(
                lease.hold,
                lease.written,
                list(map(wire.encode, events)),
                last=isinstance(events[-1], Last),
            )
            for lease, events in fresh
        ]
        self._close(self._transport.append(batch))
        self._close(entries.hold.token for entries in batch if entries.last)
        for lease, events in fresh:
            del lease.unwritten[: len(events)]
            lease.written += len(events)
            lease.crashes = 0

    def _beat(self) -> None:
        holds = [lease.hold for lease in list(self._leases.values())]
        self._close(self._transport.renew(holds, LEASE))
        self._announce(LEASE)
        peers = map(wire.decode_presence, self._transport.workers())
        capacity = sum(peer.card.capacity for peer in peers if peer.model == self.model)
        self._share = self._card.capacity / max(capacity, 1)
        if self.health.settled and (count := self._transport.reap(self.model)):
            logger.warning("requeued %d jobs of a worker that fell silent", count)

    def _announce(self, ttl: float) -> None:
        presence = wire.Presence(self.name, self.model, self._card, len(self._leases))
        self._transport.announce(self.name, wire.encode(presence), ttl)

    def _close(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            if lease := self._leases.pop(token, None):
                lease.closed = True
