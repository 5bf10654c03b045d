"""A worker process from start to end: load the model, then serve until a signal."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

from latentgate.broker.courier import Courier
from latentgate.broker.transport import Transport
from latentgate.settings import EngineSettings
from latentgate.worker.loop import Worker
from latentgate_models.checkpoint import locate
from latentgate_models.contract import Engine, LoadError

logger = logging.getLogger(__name__)


def load_engine(model: str, settings: EngineSettings) -> Engine[Any]:
    """The checkpoint's files decide the engine. Only the one needed is imported."""
    folder = locate(model)
    if (folder / "model_index.json").exists():
        from latentgate_models.image.engine import load_image_engine

        return load_image_engine(folder)
    if (folder / "config.json").exists():
        from latentgate_models.text.load import load_text_engine

        return load_text_engine(
            folder,
            threads=settings.threads,
            cache_bytes=settings.kv_cache_mb << 20,
            context_length=settings.context_length,
            max_sequences=settings.max_sequences,
            step_tokens=settings.step_tokens,
        )
    raise LoadError(f"{model} has neither config.json nor model_index.json")


def serve_engine(
    engine: Engine[Any], model: str, transport: Transport, ready: Callable[[], None] = lambda: None
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # the libraries' objects would make each full collection a pause in every stream
    logger.info("%s is ready", model)
    ready()
    Worker(engine, Courier(transport, model, engine.card)).run()
