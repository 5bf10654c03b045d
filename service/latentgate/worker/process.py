"""A worker process, from its model being loaded until a signal ends it."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from threading import Thread
from typing import Any

from latentgate import allocator
from latentgate.broker.transport import Transport
from latentgate.broker.worker_client import WorkerClient
from latentgate.worker.loop import Worker
from latentgate.worker.metrics import WorkerMetrics
from latentgate_models.contract import Engine

logger = logging.getLogger(__name__)


def exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    Thread(target=watch, daemon=True).start()


def _requeue_on_sigterm(broker: WorkerClient) -> None:
    """Python runs a handler only between native calls, and a whole step can be one such call."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        while os.read(signals, 1)[0] != signal.SIGTERM:
            pass
        broker.stop()

    Thread(target=watch, daemon=True).start()


def serve_engine(
    engine: Engine[Any],
    model: str,
    transport: Transport,
    ready: Callable[[Worker], None],
) -> None:
    exit_on_sigterm()
    broker, metrics = WorkerClient(transport, model, engine.info), WorkerMetrics(model, engine)
    _requeue_on_sigterm(broker)
    sys.setswitchinterval(0.0005)  # how long a step may wait for a thread that prepares a job
    allocator.freeze()
    logger.info("%s is ready", model)
    ready(worker := Worker(engine, broker, metrics))
    worker.run()
