"""The worker loop: admit jobs, step the engine, publish what comes out."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Thread, stack_size
from time import monotonic
from typing import Any

from latentgate.broker.leases import Lease
from latentgate.broker.worker_client import WorkerClient
from latentgate.logs import about
from latentgate.worker.faults import is_device_fault
from latentgate.worker.job_fetcher import PREPARE_THREADS, JobFetcher
from latentgate.worker.metrics import WorkerMetrics
from latentgate_models.contract import Engine, Last

logger = logging.getLogger(__name__)

STACK = 128 << 20  # compiling a schema recurses through every `$ref` in a chain


class Worker:
    def __init__(self, engine: Engine[Any], broker: WorkerClient, metrics: WorkerMetrics) -> None:
        self._engine, self._broker, self._metrics = engine, broker, metrics
        self.health = broker.health
        self._fetcher = JobFetcher(engine, broker, metrics)
        self._running: dict[str, Lease] = {}
        self._iteration_began = monotonic()

    def stalled_for(self) -> float:
        """Seconds. Leases are renewed from another thread, so only a restart frees a stuck job."""
        return monotonic() - min(self._iteration_began, self._fetcher.preparing_since())

    def run(self) -> None:
        """Serve until an exception, such as a signal's, ends it; then requeue every job."""
        preparers = [self._fetcher.prepare_forever] * PREPARE_THREADS
        tasks = [self._broker.run, self._fetcher.claim_forever, *preparers]
        threads = list(map(_in_background, tasks))
        try:
            while not any(thread.done() for thread in threads):
                self._iteration_began = monotonic()
                self._drop([lease for lease in self._running.values() if lease.closed])
                self._metrics.record_iteration()
                self._fetcher.set_room(self._engine.room(), self._engine.backlogged())
                for ready in self._fetcher.ready_jobs(block=not self._running):
                    if isinstance(ready, Event):  # the next job must run alone
                        self._requeue(crashed=False)
                        ready.set()
                    else:
                        self._admit(*ready)
                if self._running:
                    self._step()
            next(thread for thread in threads if thread.done()).result()
        finally:
            self._broker.stop()

    def _admit(self, lease: Lease, prepared: Any) -> None:
        self._engine.cancel(lease.job.id)  # its last lease may have been ours too
        self._engine.add(prepared)
        self._running[lease.job.id] = lease

    def _step(self) -> None:
        began = monotonic()
        try:
            events = self._engine.step()
        except Exception as error:  # out of memory, most likely; treated like a crash
            logger.exception("a step failed")
            self._metrics.errors["step"].inc()
            self._requeue(crashed=True)
            if is_device_fault(error):
                raise
            return
        self._metrics.record_step(began, len(self._running), events)
        for job_id, event in events:
            self._broker.publish(self._running[job_id], event)
            if isinstance(event, Last):
                del self._running[job_id]

    def _requeue(self, crashed: bool) -> None:
        leases = list(self._running.values())
        self._drop(leases)
        self._broker.release(leases, crashed)

    def _drop(self, leases: list[Lease]) -> None:
        for lease in leases:
            logger.info("job dropped", extra=about(lease.job))
            self._engine.cancel(lease.job.id)
            del self._running[lease.job.id]


def _in_background(task: Callable[[], None]) -> Future[None]:
    """Run `task` on a thread that does not keep the process alive."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            task()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    usual = stack_size(STACK)
    Thread(target=run, daemon=True).start()
    stack_size(usual)
    return outcome
