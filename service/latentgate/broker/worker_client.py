"""A worker's side of the broker: it claims jobs, keeps their leases and writes their events.

Writing and heartbeats have their own thread, so a long step never costs a lease.
"""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from time import monotonic, sleep

import msgspec

from latentgate.broker import wire
from latentgate.broker.health import HEARTBEAT_INTERVAL, LEASE_TTL, Health
from latentgate.broker.leases import Lease, Leases
from latentgate.broker.routing import RoutingPolicy
from latentgate.broker.transport import (
    Claimant,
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
# between a job's first and last are flushed together: for 40 ms, and longer as more jobs run.
FLUSH_INTERVAL, FLUSH_INTERVAL_PER_JOB, MAX_FLUSH_INTERVAL = 0.04, 0.00125, 0.06
REPLAY_PAGE = 4096  # events. A log of millions in one read would outlast Redis's timeout.
MAX_WRITE = 2 << 20  # characters of one job's events in a write, which all other jobs wait for
OVERFLOW = Failed(
    429,
    "The job was stopped, because its result would take your stored requests and results past "
    "twice their limit (--max-stored-mb). Ask for less, or delete jobs that have ended.",
    code="quota_exceeded",
)


class WorkerClient:
    def __init__(self, transport: Transport, model: str, model_info: ModelInfo) -> None:
        # Containers on the host's network, or in one pod, have the same host name and process id.
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.health = Health()
        self._transport, self.model, self._model_info = transport, model, model_info
        self._leases = Leases(transport)
        self._urgent = threading.Event()
        self._claiming = threading.Lock()
        self._stopped = False
        self._routing = RoutingPolicy(self.name, model_info)
        self._may_claim = threading.Event()
        self._last_arrival = 0.0

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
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

    def try_claim(
        self, has_room: bool, backlogged: Collection[str] = (), busy: Collection[str] = ()
    ) -> Lease | None:
        """A job for this worker, if there is one now. After `None`, call `wait_for_jobs`.

        Tenants in `busy` get nothing. Without room, those in `backlogged` get nothing that joins
        the batch.
        """
        self._may_claim.clear()
        with suppress(UnavailableError):
            open_jobs = 0 if self._routing.alone else sum(self._transport.backlog(self.model))
            load = len(self._leases), open_jobs
            return self._claim(self._routing.claimant(*load, has_room, backlogged, busy))
        return None

    def wait_for_jobs(self) -> None:
        """Block until `try_claim` is worth calling again."""
        self._may_claim.wait(self._routing.poll_interval(monotonic() - self._last_arrival))

    def wake(self) -> None:
        """End `wait_for_jobs`, because this worker can take more than it could."""
        self._may_claim.set()

    def refuse(self, lease: Lease, failure: Failed) -> None:
        """Pass on a job that this worker cannot run, or fail it if no other can either."""
        try:
            final = self._pass_on(lease.lease_token, lease.refusals, failure)
        except UnavailableError:  # the lease runs out, and the job is tried again
            final = None
        if final:
            self.publish(lease, final)
        else:
            logger.info("job passed on", extra=about(lease.job, status=failure.status))
            self._leases.close([lease.lease_token.token])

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

    def _listen(self) -> None:
        cursor = "0"
        while not self._stopped:
            try:
                cursor, arrived = self._transport.wait(arrivals(self.model), cursor, 1.0)
            except UnavailableError:
                sleep(HEARTBEAT_INTERVAL / 4)
                continue
            if arrived:
                self._last_arrival = monotonic()
                self.wake()

    def _claim(self, claimant: Claimant) -> Lease | None:
        token = secrets.token_hex(8)
        with self._claiming:
            if self._stopped:
                return None
            if not (claim := self._transport.claim(self.model, token, LEASE_TTL, claimant)):
                return None
            self.wake()  # even if this job comes to nothing, the next may be waiting
            lease_token = LeaseToken(claim.id, token)
            try:
                job = wire.decode_exactly(wire.JOB, claim.job)
            except msgspec.DecodeError as error:
                if final := self._pass_on(lease_token, claim.refusals, _unreadable(error)):
                    self._transport.end(claim.id, wire.encode(final))
                return None
            lease = Lease(job, lease_token, claim.crashes, claim.logged, claim.refusals)
            self._leases.add(lease)
        if job.model not in (self.model, *self._model_info.adapters):
            message = f"No running worker has the adapter {job.model!r}. Try again when one has."
            self.refuse(lease, Failed(503, message, "model"))
            return None
        try:
            self._read_log(lease)
        except UnavailableError:
            self.release([lease], crashed=False)
            raise
        except msgspec.DecodeError as error:
            self.refuse(lease, _unreadable(error))
            return None
        logger.info("job claimed", extra=about(job, replayed=claim.logged, crashes=claim.crashes))
        return None if lease.closed else lease

    def _pass_on(
        self, lease_token: LeaseToken, refusals: dict[str, str], failure: Failed
    ) -> Failed | None:
        """Requeue a job for unlike workers. If all have refused it, return the failure to report:
        a 4xx if there is one, since that worker got as far as checking the request."""
        self._observe_peers()
        if self._routing.peers - refusals.keys():
            self._transport.refuse(lease_token, self._routing.fingerprint, wire.encode(failure))
            return None
        others = (msgspec.json.decode(text, type=Failed) for text in refusals.values())
        return min([failure, *others], key=lambda each: each.status)

    def _read_log(self, lease: Lease) -> None:
        """Heartbeats keep the lease meanwhile."""
        while not lease.closed and (left := lease.written - len(lease.log)):
            [page] = self._transport.read([(lease.job.id, len(lease.log))], min(left, REPLAY_PAGE))
            if page:
                lease.log += map(wire.decode_event, page)
            else:  # the job is gone
                self._leases.close([lease.lease_token.token])

    def _write(self, leases: list[Lease]) -> None:
        for lease in leases:
            lease.urgent = False
        batch = {lease: _next_append(lease) for lease in leases if lease.unwritten}
        if not batch:
            return
        self._leases.close(self._transport.append(list(batch.values()), wire.encode(OVERFLOW)))
        self._leases.close(append.lease_token.token for append in batch.values() if append.last)
        for lease, append in batch.items():
            del lease.unwritten[: len(append.events)]
            lease.written += len(append.events)
            lease.crashes = 0

    def _heartbeat(self) -> None:
        self._leases.renew()
        self._announce(LEASE_TTL)
        self._observe_peers()
        if self.health.past_grace_period:
            self._leases.requeue_expired(self.model)

    def _observe_peers(self) -> None:
        workers = wire.decode_heartbeats(self._transport.workers())
        pool = [worker for worker in workers if worker.model == self.model]
        self._routing.observe(pool, complete=self.health.past_grace_period)

    def _announce(self, ttl: float) -> None:
        heartbeat = wire.Heartbeat(
            self.name, self.model, self._model_info, len(self._leases), self._routing.fingerprint
        )
        self._transport.announce(self.name, wire.encode(heartbeat), ttl)


def _next_append(lease: Lease) -> LogAppend:
    texts, size = [], 0
    for event in lease.unwritten[:]:
        texts.append(wire.encode(event))
        if (size := size + len(texts[-1])) > MAX_WRITE:
            break
    return LogAppend(lease.lease_token, lease.written, texts, last=isinstance(event, Last))


def _unreadable(error: msgspec.DecodeError) -> Failed:
    message = f"The workers cannot read this job, and may be of an older release: {error}."
    return Failed(503, message, code="unsupported_by_workers")
