"""The worker loop: take in jobs, step the engine, publish what comes out."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread, stack_size
from time import monotonic
from typing import Any

from latentgate.broker.courier import Courier, Lease
from latentgate.logs import about
from latentgate.worker.intake import Intake, is_suspect
from latentgate.worker.metrics import Meter
from latentgate_models.contract import Engine, Last

logger = logging.getLogger(__name__)

STACK = 512 << 20  # compiling a schema recurses through every `$ref` in a chain


class Worker:
    def __init__(self, engine: Engine[Any], courier: Courier, meter: Meter) -> None:
        self._engine, self._courier, self._meter = engine, courier, meter
        self._intake = Intake(engine, courier, meter)
        self._running: dict[str, Lease] = {}

    def run(self) -> None:
        """Serve until an exception, such as a signal's, ends it; then hand every job back."""
        helpers = [_in_background(self._courier.run), _in_background(self._intake.run)]
        try:
            while not any(helper.done() for helper in helpers):
                self._drop([lease for lease in self._running.values() if lease.closed])
                self._meter.turn()
                self._intake.offer(self._engine.room())
                for lease, prepared in self._intake.arrivals(block=not self._running):
                    self._admit(lease, prepared)
                if self._running:
                    self._step()
            next(helper for helper in helpers if helper.done()).result()
        finally:
            self._courier.stop()

    def _admit(self, lease: Lease, prepared: Any) -> None:
        if is_suspect(lease):
            self._hand_back(blame=False)
        self._engine.cancel(lease.job.id)  # its last lease may have been ours too
        self._engine.add(prepared)
        self._running[lease.job.id] = lease

    def _step(self) -> None:
        began = monotonic()
        try:
            events = self._engine.step()
        except Exception as error:  # out of memory, most likely; treated like a crash
            logger.exception("a step failed")
            self._meter.errors["step"].inc()
            self._hand_back(blame=True)
            if type(error).__name__ == "AcceleratorError":  # only a new process clears a GPU fault
                raise
            return
        self._meter.step(began, len(self._running), events)
        for job_id, event in events:
            self._courier.publish(self._running[job_id], event)
            if isinstance(event, Last):
                del self._running[job_id]

    def _hand_back(self, blame: bool) -> None:
        leases = list(self._running.values())
        self._drop(leases)
        self._courier.release(leases, blame)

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
