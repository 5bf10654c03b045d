"""A worker process, from its model being loaded until a signal ends it."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

from latentgate.broker.courier import Courier
from latentgate.broker.transport import Transport
from latentgate.worker.loop import Worker
from latentgate_models.contract import Engine

logger = logging.getLogger(__name__)


def serve_engine(
    engine: Engine[Any], model: str, transport: Transport, ready: Callable[[], None] = lambda: None
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # the libraries' objects would make each full collection a pause in every stream
    logger.info("%s is ready", model)
    ready()
    Worker(engine, Courier(transport, model, engine.card)).run()
