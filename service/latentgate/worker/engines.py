"""Builds the engine that a checkpoint's files call for. Only its libraries are imported."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from latentgate.settings import EngineSettings
from latentgate.worker.devices import rank_devices, take_device, text_ops
from latentgate_models.cgroup import usable_cores
from latentgate_models.contract import Engine, LoadError, first_line
from latentgate_models.contract.image import ImageRequest
from latentgate_models.loader.gguf.names import is_gguf
from latentgate_models.loader.hub import commit_of, locate
from latentgate_models.loader.pipeline_files import INDEX, needed_files, takes_sixteen_bits
from latentgate_models.loader.safetensors import WEIGHTS
from latentgate_models.text.inputs import generation_config
from latentgate_models.text.pooling.config import is_pooling, read_pooling_config

logger = logging.getLogger(__name__)

IMAGE_KEYS = {*ImageRequest.__struct_fields__, "max_sequence_length"}  # of a generation config


def load_engine(model: str, settings: EngineSettings, memory_fraction: float = 1.0) -> Engine[Any]:
    """`memory_fraction` is how much of a GPU's memory this model may take."""
    loras = {name: locate(path) for name, path in settings.adapters(model).items()}
    template = _read_template(settings.template_file(model))
    folder, files, commit = _locate_model(model, settings)
    if (is_image := _is_image(model, folder)) or is_pooling(folder):
        if template:
            raise LoadError(f"--chat-template is for models that write text, and {model} is none")
        if settings.tensor_parallel > 1:
            logger.warning("%s uses one device: --tensor-parallel is for text generation", model)
            settings = settings.model_copy(update={"tensor_parallel": 1})
    if is_image:
        load = partial(_load_image, files=files)
    elif files:
        raise LoadError(f"--component is for image models, and {model} is none")
    else:
        one_rank = partial(_load_text, chat_template=template)
        load = partial(_load_ranks, one_rank) if settings.tensor_parallel > 1 else one_rank
    engine = load(folder, settings, loras, _overrides(model, settings, folder), memory_fraction)
    engine.info = structs.replace(engine.info, revision=commit)
    return engine


def _locate_model(model: str, settings: EngineSettings) -> tuple[Path, dict[str, Path], str | None]:
    """Its folder, the files that replace some of its components, and its commit.

    A single safetensors file replaces components of the pipeline that it is a checkpoint of.
    """
    files = {name: locate(path) for name, path in settings.components(model).items()}
    whole = None

    def all_files(folder: Path) -> dict[str, Path]:
        return (dict.fromkeys(whole.components(folder), whole.path) if whole else {}) | files

    def check(folder: Path) -> None:
        _check_configs(model, settings, folder, all_files(folder))

    def select(folder: Path, names: list[str]) -> list[str]:
        _share_cores()
        sixteen_bits = takes_sixteen_bits(take_device(settings.device), settings.quantize)
        return needed_files(folder, names, all_files(folder), sixteen_bits)

    path = locate(model, check, select)
    if not (path.is_file() and path.suffix == WEIGHTS):
        return path, files, commit_of(path)
    _share_cores()
    from latentgate_models.loader.single_file import SingleFile

    whole = SingleFile(path)
    beside = (path.parent / INDEX).exists() and not commit_of(path)
    base = str(path.parent) if beside else whole.repository()
    logger.info("the configs and other components of %s are those of %s", path.name, base)
    folder = locate(base, check, select)
    return folder, all_files(folder), commit_of(path)


def _share_cores() -> None:
    """torch's threads alternate with the kernels', and would otherwise spin through their turns."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # read when torch is imported


def _read_template(file: str | None) -> str | None:
    if file is None:
        return None
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        source = Path(file).expanduser().read_text("utf-8-sig")
        _compile_jinja_template(source)
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise LoadError(f"--chat-template {file[:200]} did not load: {first_line(error)}") from None
    if "messages" not in source:
        raise LoadError(f"--chat-template {file} never reads `messages`, so it is no chat template")
    return source


def _is_image(model: str, folder: Path) -> bool:
    if (folder / INDEX).exists():
        _share_cores()
        return True
    if is_gguf(folder) or (folder / "config.json").exists():
        return False
    raise LoadError(f"{model} has neither config.json nor model_index.json, and is no GGUF file")


def _overrides(model: str, settings: EngineSettings, folder: Path) -> dict[str, Any]:
    text_keys = generation_config.KEYS - IMAGE_KEYS
    return settings.overrides(model, text_keys if _is_image(model, folder) else IMAGE_KEYS)


def _check_configs(
    model: str, settings: EngineSettings, folder: Path, files: dict[str, Path]
) -> None:
    """Runs before a model's weights are downloaded."""
    overrides = _overrides(model, settings, folder)
    if _is_image(model, folder):
        from latentgate_models.image.load import check_image_configs

        check_image_configs(folder, overrides, files)
    elif is_pooling(folder):
        read_pooling_config(folder)
    else:
        from latentgate_models.text.load import check_text_configs

        check_text_configs(folder, overrides)
        _draft(settings)  # it is small, so it goes first


def _draft(settings: EngineSettings) -> Path | Literal["mtp"] | None:
    from latentgate_models.text.load import check_text_configs

    if settings.draft_model == "mtp":
        return "mtp"
    return locate(settings.draft_model, check_text_configs) if settings.draft_model else None


def _load_image(
    folder: Path,
    settings: EngineSettings,
    loras: dict[str, Path],
    overrides: dict[str, Any],
    memory_fraction: float,
    files: dict[str, Path],
) -> Engine[Any]:
    import torch

    from latentgate_models.image.load import load_image_engine

    torch.set_num_threads(settings.threads or min(torch.get_num_threads(), usable_cores()))
    device = take_device(settings.device)
    return load_image_engine(
        folder,
        device=device,
        loras=loras,
        step_cache=settings.step_cache,
        share=memory_fraction,
        generation_config=overrides,
        files=files,
        quantize=settings.quantize,
    )


def _load_text(
    folder: Path,
    settings: EngineSettings,
    loras: dict[str, Path],
    overrides: dict[str, Any],
    memory_fraction: float,
    chat_template: str | None,
) -> Engine[Any]:
    from latentgate_models.text.limits import Limits
    from latentgate_models.text.load import load_text_engine

    ops = text_ops(settings, memory_fraction)
    usual = Limits.usual(ops)
    limits = Limits(
        settings.kv_cache_mb and settings.kv_cache_mb << 20,
        settings.context_length,
        settings.max_sequences or usual.max_sequences,
        settings.step_tokens or usual.step_tokens,
    )
    if is_pooling(folder):
        from latentgate_models.text.pooling.engine import load_pooling_engine

        if loras:
            raise LoadError("an embedding or reranking model takes no --lora: merge the adapter")
        return load_pooling_engine(folder, ops, limits)
    draft = _draft(settings)
    return load_text_engine(
        folder, ops, limits, loras, settings.speculate, draft, overrides, chat_template
    )


def _load_ranks(
    load: Callable[..., Engine[Any]], folder: Path, settings: EngineSettings, *others: Any
) -> Engine[Any]:
    """Every rank loads the same engine. The first one's then drives the others' runners."""
    from latentgate.worker.ranks import Ranks
    from latentgate_models.text.engine import TextEngine
    from latentgate_models.text.runner.tensor_parallel import TensorParallelRunner

    if settings.draft_model:
        raise LoadError("--draft-model does not go with --tensor-parallel: leave it out")
    devices = rank_devices(settings)
    each = (settings.model_copy(update={"device": device}) for device in devices)
    loads = [partial(load, folder, own, *others) for own in each]
    with Ranks(loads, "gloo" if devices[0] == "cpu" else "nccl") as ranks:
        if not isinstance(engine := loads[0](), TextEngine):
            raise LoadError("--tensor-parallel is not supported for diffusion models")
    engine.runner = TensorParallelRunner(engine.runner, ranks)
    return engine
