"""Builds an image engine from a checkpoint in diffusers' layout."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from latentgate_models.contract import LoadError, first_line
from latentgate_models.image import offload
from latentgate_models.image.components import DENOISERS, Components
from latentgate_models.image.engine import MAX_ROW_PIXELS, ImageEngine
from latentgate_models.image.families import Family, find_family
from latentgate_models.image.families.defaults import Defaults, configured, read_defaults
from latentgate_models.image.io.async_output import AsyncDecoder
from latentgate_models.image.linears import pack_on_cpu
from latentgate_models.image.lora.adapters import Adapters
from latentgate_models.image.lora.matching import read_terms
from latentgate_models.image.pipelines.arguments import Arguments
from latentgate_models.image.pipelines.engine import PipelineEngine
from latentgate_models.image.pipelines.pipeline import Pipeline, find_pipeline
from latentgate_models.image.sampling.clip_guidance import ClipGuidance
from latentgate_models.image.vae.cpu import use_kernels
from latentgate_models.loader.pipeline_files import TOWER
from latentgate_models.ops.rounding import Precision

logger = logging.getLogger(__name__)


def check_image_configs(
    folder: Path, generation_config: Mapping[str, Any] = {}, files: Mapping[str, Path] = {}
) -> None:
    """Refuses what can be refused before the weights are downloaded."""
    with _loading(folder):
        components = Components(folder, generation_config=generation_config, files=files)
        _choose(components)
        components.check_files()


def load_image_engine(
    folder: Path,
    *,
    device: str = "cpu",
    loras: Mapping[str, Path] = {},
    step_cache: float = 0,
    share: float = 1.0,
    generation_config: Mapping[str, Any] = {},
    files: Mapping[str, Path] = {},
    quantize: Precision = "auto",
) -> ImageEngine | PipelineEngine:
    """The engine for a diffusers-layout checkpoint, with the LoRA adapters named in `loras`.

    `share` is how much of a GPU's memory it may take. `generation_config` overrides the
    checkpoint's defaults. `files` hold components, such as `transformer`, in place of folders.
    """
    with _loading(folder):
        components = Components(folder, device, bool(loras), generation_config, files, quantize)
        if isinstance(chosen := _choose(components), str):
            return _load_pipeline(components, chosen, loras, step_cache, share)
        family = chosen(components)
        adapters = _prepare(components, loras, share, family)
        clip_guidance = None
        if (folder / TOWER).is_dir():
            clip_guidance = ClipGuidance(components, family.text_encoders[0], family.autoencoder)
        _dry_run(family)
    if family.device.type != "cuda":
        return ImageEngine(family, clip_guidance, adapters, step_cache)
    from latentgate_models.image import gpu

    gpu.use_triton_group_norm(family)
    family.autoencoder.tiled = short = offload.is_short(components, share)
    pixels = min(gpu.fitting_pixels(family, share), MAX_ROW_PIXELS)
    gpu.accelerate(family, adapters, graphs=not short)
    return ImageEngine(family, clip_guidance, adapters, step_cache, pixels, AsyncDecoder())


def _choose(components: Components) -> type[Family] | str:
    """The checkpoint's family, or why its own pipeline must run it."""
    components.check_precision()
    read_defaults(components, Defaults())
    try:
        return find_family(components)
    except LoadError as reason:
        try:
            Arguments(find_pipeline(components), configured(components))
        except LoadError as refusal:
            raise LoadError(f"{refusal}; and {reason}") from None
        return str(reason)


def _prepare(
    components: Components, loras: Mapping[str, Path], share: float, family: Family | None = None
) -> Adapters:
    """Puts the loaded networks on their device or its kernels, and reads the adapters for them."""
    offload.place_text_encoders(components, share)
    terms = {name: read_terms(name, path, components) for name, path in loras.items()}
    running: dict[str, Any] = dict(components.networks)
    if family:  # it may run the denoiser in a form of its own
        running |= dict.fromkeys(running.keys() & DENOISERS, family.network)
    for name, network in running.items() if components.native else ():
        precision = components.precision
        if name == "vae":
            if use_kernels(network, precision) and family:
                family.autoencoder.on_kernels = True
        elif isinstance(network, torch.nn.Module):
            rounds = name.startswith(DENOISERS) or precision == "none"
            pack_on_cpu(network, precision if rounds else "auto")
    components.refuse_unread()
    return Adapters(terms, running)


def _load_pipeline(
    components: Components, reason: str, loras: Mapping[str, Path], step_cache: float, share: float
) -> PipelineEngine:
    name = components.index["_class_name"]
    if step_cache:
        raise LoadError(f"--step-cache does not reach into diffusers' {name}: leave it out")
    pipeline = Pipeline(components)
    adapters = _prepare(components, loras, share)
    arguments = Arguments(pipeline.kind, configured(components), pipeline.tokenizer())
    engine = PipelineEngine(pipeline, arguments, adapters)
    engine.dry_run()
    logger.warning("diffusers' own %s runs this model, one image at a time: %s", name, reason)
    return engine


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the libraries report a damaged checkpoint in many ways
        cause = first_line(error)
        raise LoadError(f"{folder} did not load: {type(error).__name__}: {cause}") from error


@torch.inference_mode()
def _dry_run(family: Family) -> None:
    """Components that do not fit each other should stop the start, not the first request."""
    if family.guidance == "none" and family.defaults.guidance_scale > 1:
        raise LoadError("generation config: this model takes no guidance_scale above 1")
    shape = family.autoencoder.shape(family.sizes.smallest)
    x = torch.zeros(1, *shape, device=family.device, dtype=family.dtype)
    one = torch.ones(1, device=family.device)
    condition = family.join([family.unconditional()])
    family.autoencoder.decode(family.predict(x, one, condition, one).float())
