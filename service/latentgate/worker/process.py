"""A worker process from start to end: load the model, then serve until a signal."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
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
    loras = {name: locate(path) for name, path in settings.adapters(model).items()}
    if (folder / "model_index.json").exists():
        from latentgate_models.image.engine import load_image_engine

        return load_image_engine(folder, loras=loras)
    if (folder / "config.json").exists():
        return _load_text(folder, settings, loras)
    raise LoadError(f"{model} has neither config.json nor model_index.json")


def _load_text(folder: Path, settings: EngineSettings, loras: dict[str, Path]) -> Engine[Any]:
    import torch

    from latentgate_models.ops.cpu.backend import CpuOps
    from latentgate_models.text.load import load_text_engine
    from latentgate_models.text.model import Limits

    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    ops = CpuOps(settings.threads, int8=settings.quantize == "int8")
    limits = Limits(
        settings.kv_cache_mb << 20,
        settings.context_length,
        settings.max_sequences,
        settings.step_tokens,
    )
    return load_text_engine(folder, ops, limits, loras, settings.speculate)


def serve_engine(
    engine: Engine[Any], model: str, transport: Transport, ready: Callable[[], None] = lambda: None
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # the libraries' objects would make each full collection a pause in every stream
    logger.info("%s is ready", model)
    ready()
    Worker(engine, Courier(transport, model, engine.card)).run()
