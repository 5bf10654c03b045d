"""Builds the engine that a checkpoint's files call for. Only its libraries are imported."""

from pathlib import Path
from typing import Any

from latentgate.settings import EngineSettings
from latentgate_models.checkpoint import locate
from latentgate_models.contract import Engine, LoadError


def load_engine(model: str, settings: EngineSettings) -> Engine[Any]:
    folder = locate(model)
    loras = {name: locate(path) for name, path in settings.adapters(model).items()}
    if (folder / "model_index.json").exists():
        return _load_image(folder, settings, loras)
    if (folder / "config.json").exists():
        return _load_text(folder, settings, loras)
    raise LoadError(f"{model} has neither config.json nor model_index.json")


def _load_image(folder: Path, settings: EngineSettings, loras: dict[str, Path]) -> Engine[Any]:
    import torch

    from latentgate_models.image.engine import load_image_engine

    if settings.threads:
        torch.set_num_threads(settings.threads)
    return load_image_engine(folder, loras=loras)


def _load_text(folder: Path, settings: EngineSettings, loras: dict[str, Path]) -> Engine[Any]:
    from latentgate_models.ops.cpu.backend import CpuOps
    from latentgate_models.text.load import load_text_engine
    from latentgate_models.text.model import Limits

    ops = CpuOps(settings.threads, int8=settings.quantize == "int8")
    limits = Limits(
        settings.kv_cache_mb and settings.kv_cache_mb << 20,
        settings.context_length,
        settings.max_sequences or Limits.max_sequences,
        settings.step_tokens or Limits.step_tokens,
    )
    draft = locate(settings.draft_model) if settings.draft_model else None
    return load_text_engine(folder, ops, limits, loras, settings.speculate, draft)
