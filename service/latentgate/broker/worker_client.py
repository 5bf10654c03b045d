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
from time import monotonic, sleep

import msgspec

from latentgate.broker import wire
from latentgate.broker.health import HEARTBEAT_INTERVAL, LEASE_TTL, Health
from latentgate.broker.leases import Lease, Leases
from latentgate.broker.transport import (
    UNBATCHED,
    LeaseToken,
    LogAppend,
    Transport,
    UnavailableError,
    arrivals,
)
from latentgate.logs import about
from latentgate_models.contract import Event, Failed, Last, ModelInfo
from latentgate_models.contract.text import Delta

logger = logging.getLogger(__name__)

# Each write wakes Redis, a gateway and a client, which may share the kernels' cores. So tokens
# between a job's first and last are flushed together: for 20 ms, and longer as more jobs run.
FLUSH_INTERVAL, FLUSH_INTERVAL_PER_JOB, MAX_FLUSH_INTERVAL = 0.02, 0.0025, 0.06
REPLAY_PAGE = 4096  # events. A log of millions in one read would outlast Redis's timeout.


class WorkerClient:
    def __init__(self, transport: Transport, model: str, model_info: ModelInfo) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}"
        self.health = Health()
        self._transport, self.model, self._model_info = transport, model, model_info
        self._leases = Leases(transport)
        self._urgent = threading.Event()
        self._claiming = threading.Lock()
        self._stopped = False
        self._cursor = "0"
        self._capacity_fraction = 1.0  # this worker's part of the model's whole capacity

    def run(self) -> None:
        heartbeat_at = flush_at = 0.0
        while not self._stopped:
            self._urgent.clear()
            leases = self._leases.snapshot()
            if monotonic() >= flush_at:
                flush_at = monotonic() + min(
                    FLUSH_INTERVAL + FLUSH_INTERVAL_PER_JOB * len(leases), MAX_FLUSH_INTERVAL
                )
            else:  # in a large batch some job is always starting or ending
                leases = [lease for lease in leases if lease.urgent]
            with self.health.probe():
                self._write(leases)
                if monotonic() >= heartbeat_at or not self.health.up:
                    self._heartbeat()
                    heartbeat_at = monotonic() + HEARTBEAT_INTERVAL
            busy = self._leases and self.health.up
            self._urgent.wait(flush_at - monotonic() if busy else HEARTBEAT_INTERVAL / 4)

    def claim(self) -> Lease:
        """Block until there is a job for this worker."""
        passed_over = False
        while True:
            try:
                if (passed_over or self._below_fair_load()) and (lease := self._claim()):
                    return lease
                self._cursor, arrived = self._transport.wait(
                    arrivals(self.model), self._cursor, HEARTBEAT_INTERVAL / 4
                )
                passed_over = not arrived  # whoever should have taken what waits has not
            except UnavailableError:
                sleep(HEARTBEAT_INTERVAL / 4)

    def claim_unbatched(self) -> Lease | None:
        """A job that needs no room in the batch, if one is waiting."""
        with suppress(UnavailableError):
            return self._claim(UNBATCHED) if self.health.up else None
        return None

    def publish(self, lease: Lease, event: Event) -> None:
        if isinstance(event, Last):
            status = event.status if isinstance(event, Failed) else 200
            logger.info("job finished", extra=about(lease.job, status=status))
        lease.unwritten.append(event)
        if not isinstance(event, Delta) or lease.written < 2:  # `Started`, then the first token
            lease.urgent = True
            self._urgent.set()

    def release(self, leases: Iterable[Lease], crashed: bool) -> None:
        """Requeue jobs. Their unwritten events are dropped, and the next holder redoes them."""
        with self.health.probe():  # failing that, the leases run out
            self._leases.release(leases, crashed)

    def stop(self) -> None:
        """Returns once every job is requeued, whichever thread asked first."""
        with self._claiming:
            if self._stopped:
                return
            self._stopped = True
            self.release(self._leases.snapshot(), crashed=False)
            with self.health.probe():
                self._announce(ttl=0)

    def _below_fair_load(self) -> bool:
        """Taking only up to its fraction of all open jobs spreads them by capacity."""
        if self._capacity_fraction >= 1:
            return True
        waiting, held = self._transport.backlog(self.model)
        return len(self._leases) < math.ceil((waiting + held) * self._capacity_fraction)

    def _claim(self, prefix: str = "") -> Lease | None:
        token = secrets.token_hex(8)
        with self._claiming:
            if self._stopped:
                return None
            if not (claim := self._transport.claim(self.model, token, LEASE_TTL, prefix)):
                return None
            try:
                job = wire.decode_job(claim.job)
            except msgspec.DecodeError:
                self._end_unreadable(claim.id)
                return None
            lease = Lease(job, LeaseToken(job.id, token), claim.crashes, claim.logged)
            self._leases.add(lease)
        try:
            self._read_log(lease)
        except UnavailableError:
            self.release([lease], crashed=False)
            raise
        except msgspec.DecodeError:
            self._leases.close([token])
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
                self._leases.close([lease.lease_token.token])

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
            LogAppend(
                lease.lease_token,
                lease.written,
                list(map(wire.encode, events)),
                last=isinstance(events[-1], Last),
            )
            for lease, events in fresh
        ]
        self._leases.close(self._transport.append(batch))
        self._leases.close(append.lease_token.token for append in batch if append.last)
        for lease, events in fresh:
            del lease.unwritten[: len(events)]
            lease.written += len(events)
            lease.crashes = 0

    def _heartbeat(self) -> None:
        self._leases.renew()
        self._announce(LEASE_TTL)
        peers = map(wire.decode_heartbeat, self._transport.workers())
        capacity = sum(peer.model_info.capacity for peer in peers if peer.model == self.model)
        self._capacity_fraction = self._model_info.capacity / max(capacity, 1)
        if self.health.past_grace_period:
            self._leases.requeue_expired(self.model)

    def _announce(self, ttl: float) -> None:
        heartbeat = wire.Heartbeat(self.name, self.model, self._model_info, len(self._leases))
        self._transport.announce(self.name, wire.encode(heartbeat), ttl)
