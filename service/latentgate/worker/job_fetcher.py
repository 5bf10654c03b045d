"""Claims and prepares jobs on a thread of its own, so that neither delays a step."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Condition
from time import sleep
from typing import Any

from latentgate.broker.health import HEARTBEAT_INTERVAL
from latentgate.broker.leases import Lease
from latentgate.broker.worker_client import FLUSH_INTERVAL, WorkerClient
from latentgate.logs import about
from latentgate.worker.metrics import WorkerMetrics
from latentgate_models.contract import Engine, Failed, RequestError, Started

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.1  # seconds between a full worker's polls for jobs that need no room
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


def must_run_alone(lease: Lease) -> bool:
    return lease.crashes >= ISOLATE_AFTER_CRASHES and not lease.closed


class JobFetcher:
    def __init__(self, engine: Engine[Any], broker: WorkerClient, metrics: WorkerMetrics) -> None:
        self._engine, self._broker, self._metrics = engine, broker, metrics
        self._ready: SimpleQueue[tuple[Lease, Any]] = SimpleQueue()
        self._room = 0
        self._room_changed = Condition()

    def set_room(self, room: int) -> None:
        with self._room_changed:
            self._room = room - self._ready.qsize()
            if self._room > 0:
                self._room_changed.notify()

    def ready_jobs(self, block: bool) -> Iterator[tuple[Lease, Any]]:
        with suppress(Empty):
            yield self._ready.get(block, HEARTBEAT_INTERVAL)
            while True:
                yield self._ready.get_nowait()

    def run(self) -> None:
        lease = None
        while True:
            with self._room_changed:
                has_room = self._room_changed.wait_for(
                    lambda: self._room > 0, 0 if lease else POLL_INTERVAL
                )
            if not (lease := self._broker.claim() if has_room else self._broker.claim_unbatched()):
                continue
            if failure := self._prepare(lease):
                self._broker.publish(lease, failure)
            while must_run_alone(lease):
                sleep(FLUSH_INTERVAL)

    def _prepare(self, lease: Lease) -> Failed | None:
        if lease.crashes or lease.log:
            self._metrics.failovers.inc()
        if lease.crashes >= MAX_CRASHES:
            return CRASHED
        try:
            prepared = self._engine.prepare(lease.job, lease.log)
        except RequestError as error:
            self._broker.refuse(lease, error.failure)
            return None
        except Exception:
            logger.exception("job not prepared", extra=about(lease.job))
            self._metrics.errors["prepare"].inc()
            return BROKEN
        if not lease.log:
            self._broker.publish(lease, Started(self._engine.info.context_length))
        with self._room_changed:
            self._room -= 1
            self._ready.put((lease, prepared))
        return None
