"""Claims and prepares jobs on a thread of its own, so that neither delays a step."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Condition
from time import sleep
from typing import Any

from latentgate.broker.courier import GATHER, Courier, Lease
from latentgate.broker.health import HEARTBEAT
from latentgate.logs import about
from latentgate.worker.metrics import Meter
from latentgate_models.contract import Engine, Failed, RequestError, Started

logger = logging.getLogger(__name__)

LOOK = 0.1  # seconds between a full worker's looks for jobs that need no room
# A crash is blamed on every job in the batch, and forgiven when a job's log grows. A job blamed
# twice runs alone, so further crashes are its own.
SUSPECT, GUILTY = 2, 4
CRASHED = Failed(
    422,  # not a 5xx, which clients would send again
    f"The job failed {GUILTY} times, alone as well as in a batch. It may need more memory than a "
    "worker has: try a smaller request.",
    code="worker_crashed",
)
NO_ADAPTER = Failed(503, "The worker that took the job lacks this adapter. Try again.", "model")
BROKEN = Failed(500, "The worker could not prepare the job; its log says where.")


def is_suspect(lease: Lease) -> bool:
    return lease.crashes >= SUSPECT and not lease.closed


class Intake:
    def __init__(self, engine: Engine[Any], courier: Courier, meter: Meter) -> None:
        self._engine, self._courier, self._meter = engine, courier, meter
        self._ready: SimpleQueue[tuple[Lease, Any]] = SimpleQueue()
        self._room = 0
        self._offered = Condition()

    def offer(self, room: int) -> None:
        with self._offered:
            self._room = room - self._ready.qsize()
            if self._room > 0:
                self._offered.notify()

    def arrivals(self, block: bool) -> Iterator[tuple[Lease, Any]]:
        with suppress(Empty):
            yield self._ready.get(block, HEARTBEAT)
            while True:
                yield self._ready.get_nowait()

    def run(self) -> None:
        lease = None
        while True:
            with self._offered:
                has_room = self._offered.wait_for(lambda: self._room > 0, 0 if lease else LOOK)
            if not (lease := self._courier.claim() if has_room else self._courier.claim_light()):
                continue
            if failure := self._take(lease):
                self._courier.publish(lease, failure)
            while is_suspect(lease):
                sleep(GATHER)

    def _take(self, lease: Lease) -> Failed | None:
        if lease.crashes or lease.log:
            self._meter.failovers.inc()
        if lease.crashes >= GUILTY:
            return CRASHED
        if lease.job.model not in (self._courier.model, *self._engine.info.adapters):
            return NO_ADAPTER
        try:
            prepared = self._engine.prepare(lease.job, lease.log)
        except RequestError as error:
            return error.failure
        except Exception:
            logger.exception("job not prepared", extra=about(lease.job))
            self._meter.errors["prepare"].inc()
            return BROKEN
        if not lease.log:
            self._courier.publish(lease, Started())
        with self._offered:
            self._room -= 1
            self._ready.put((lease, prepared))
        return None
