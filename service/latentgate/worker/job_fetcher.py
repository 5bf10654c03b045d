"""Claims and prepares jobs on threads of their own, so that neither delays a step or other jobs."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Condition, Event
from time import monotonic, sleep
from typing import Any

from latentgate.broker.health import HEARTBEAT_INTERVAL
from latentgate.broker.leases import Lease
from latentgate.broker.worker_client import FLUSH_INTERVAL, WorkerClient
from latentgate.logs import about
from latentgate.worker.faults import is_device_fault, is_out_of_memory
from latentgate.worker.metrics import WorkerMetrics
from latentgate_models import budget
from latentgate_models.contract import Engine, Failed, RequestError, Started

logger = logging.getLogger(__name__)

PREPARE_THREADS, THREADS_PER_TENANT = 5, 2
USUAL_PREPARE = 0.05  # seconds that the next claim waits for it, so that jobs keep their order
# A crash counts against every job in the batch, until that job's log grows. A job with two
# crashes runs alone, so further crashes are its own.
ISOLATE_AFTER_CRASHES, MAX_CRASHES = 2, 4
CRASHED = Failed(
    422,  # not a 5xx, which clients would send again
    f"The job failed {MAX_CRASHES} times, alone as well as in a batch. It may need more memory "
    "than a worker has: try a smaller request.",
    code="worker_crashed",
)
BROKEN = Failed(500, "The worker could not prepare the job; its log says where.")


def _must_run_alone(lease: Lease) -> bool:
    return ISOLATE_AFTER_CRASHES <= lease.crashes < MAX_CRASHES and not lease.closed


class JobFetcher:
    """One thread runs `claim_forever`, and `PREPARE_THREADS` run `prepare_forever`."""

    def __init__(self, engine: Engine[Any], broker: WorkerClient, metrics: WorkerMetrics) -> None:
        self._engine, self._broker, self._metrics = engine, broker, metrics
        self._claimed: SimpleQueue[Lease] = SimpleQueue()
        # An `Event` asks the loop to empty its batch, and to set the event when it has.
        self._ready: SimpleQueue[tuple[Lease, Any] | Event] = SimpleQueue()
        self._changed = Condition()  # guards what follows
        self._preparing: dict[Lease, float] = {}  # when each began, or last checked in
        self._pending: dict[str, Lease] = {}  # by job id: claimed, and not yet counted in `_room`
        self._admitted: list[Lease] = []
        self._room, self._backlogged = 0, set[str]()
        self._faulted = False  # every further job would count a crash

    def preparing_since(self) -> float:
        with self._changed:
            return min(self._preparing.values(), default=monotonic())

    def set_room(self, room: int, backlogged: set[str]) -> None:
        with self._changed:
            if self._admitted or room > self._room or self._backlogged - backlogged:
                self._broker.wake()
            self._room, self._backlogged = room, backlogged
            while self._admitted:
                self._forget(self._admitted.pop())

    def ready_jobs(self, block: bool) -> Iterator[tuple[Lease, Any] | Event]:
        with suppress(Empty):
            while True:
                ready, block = self._ready.get(block, HEARTBEAT_INTERVAL), False
                if isinstance(ready, Event):
                    yield ready
                    continue
                self._admitted.append(ready[0])
                if not self._is_stale(ready[0]):
                    yield ready

    def claim_forever(self) -> None:
        while True:
            if not (lease := self._claim()):
                self._broker.wait_for_jobs()
                continue
            if _must_run_alone(lease):
                self._empty_the_worker()
            self._hand_over(lease)
            while _must_run_alone(lease):
                sleep(FLUSH_INTERVAL)

    def prepare_forever(self) -> None:
        while True:
            lease = self._claimed.get()
            ready = self._prepare(lease)
            with self._changed:
                if ready:
                    self._ready.put(ready)
                else:
                    self._forget(lease)
                del self._preparing[lease]
                self._changed.notify()
            self._broker.wake()

    def _claim(self) -> Lease | None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._preparing) < PREPARE_THREADS)
            if self._faulted:
                return None
            has_room = self._room > len(self._pending)
            backlogged = self._backlogged | {lease.job.tenant for lease in self._pending.values()}
            threads = Counter(lease.job.tenant for lease in self._preparing)
        busy = [tenant for tenant, count in threads.items() if count >= THREADS_PER_TENANT]
        return self._broker.try_claim(has_room, backlogged, busy)

    def _empty_the_worker(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._preparing)
        self._ready.put(emptied := Event())
        emptied.wait()

    def _hand_over(self, lease: Lease) -> None:
        with self._changed:
            self._preparing[lease], self._pending[lease.job.id] = monotonic(), lease
            self._claimed.put(lease)
            self._changed.wait_for(lambda: lease not in self._preparing, USUAL_PREPARE)

    def _is_stale(self, lease: Lease) -> bool:
        """A lease that ran out may be followed by another of the same job before it is closed."""
        return lease.closed or self._pending.get(lease.job.id) is not lease

    def _check_in(self, lease: Lease) -> bool:
        """Whether to stop. Work that keeps asking, such as encoding an image, does not hang."""
        with self._changed:
            self._preparing[lease] = monotonic()
        return self._is_stale(lease)

    def _forget(self, lease: Lease) -> None:
        if self._pending.get(lease.job.id) is lease:
            del self._pending[lease.job.id]

    def _prepare(self, lease: Lease) -> tuple[Lease, Any] | None:
        if lease.crashes or lease.log:
            self._metrics.failovers.inc()
        if lease.crashes >= MAX_CRASHES:
            self._broker.publish(lease, CRASHED)
            return None
        try:
            with budget.preparing(lambda: self._check_in(lease), accepted=bool(lease.log)):
                prepared = self._engine.prepare(lease.job, lease.log)
        except budget.Cancelled:
            logger.info("job dropped", extra=about(lease.job))
        except RequestError as error:
            final = error.failure.code == "too_complex"  # any other worker would spend as much
            (self._broker.publish if final else self._broker.refuse)(lease, error.failure)
        except Exception as error:
            self._fail(lease, error)
        else:
            if not lease.log:
                self._broker.publish(lease, Started(self._engine.info.context_length))
            return lease, prepared
        return None

    def _fail(self, lease: Lease, error: Exception) -> None:
        logger.error("job not prepared", exc_info=error, extra=about(lease.job))
        self._metrics.errors["prepare"].inc()
        fatal = is_device_fault(error)
        self._faulted |= fatal
        if fatal or is_out_of_memory(error) or isinstance(error, ChildProcessError):
            self._broker.release([lease], crashed=True)
        else:
            self._broker.publish(lease, BROKEN)
        if fatal:
            raise error
