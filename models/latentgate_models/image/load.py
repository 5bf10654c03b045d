"""Builds an image engine from a checkpoint in diffusers' layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from latentgate_models.contract import LoadError, first_line
from latentgate_models.image import lora
from latentgate_models.image.components import Components
from latentgate_models.image.cpu import pack_linears
from latentgate_models.image.engine import MAX_ROW_PIXELS, ImageEngine
from latentgate_models.image.families import Family, find_family
from latentgate_models.image.io.async_output import AsyncDecoder
from latentgate_models.image.sampling.clip_guidance import TOWER, ClipGuidance


def check_image_configs(folder: Path, generation_config: Mapping[str, Any] = {}) -> None:
    """Refuses what can be refused before the weights are downloaded."""
    with _loading(folder):
        find_family(Components(folder, generation_config=generation_config))


def load_image_engine(
    folder: Path,
    *,
    device: str = "cpu",
    loras: Mapping[str, Path] = {},
    step_cache: float = 0,
    share: float = 1.0,
    generation_config: Mapping[str, Any] = {},
) -> ImageEngine:
    """The engine for a diffusers-layout checkpoint, with the LoRA adapters named in `loras`.

    `share` is how much of a GPU's memory it may take. `generation_config` overrides the
    checkpoint's defaults.
    """
    with _loading(folder):
        components = Components(folder, device, bool(loras), generation_config)
        family = find_family(components)(components)
        for name, path in loras.items():
            lora.attach(name, path, components.networks)
        clip_guidance = None
        if (folder / TOWER).is_dir():
            clip_guidance = ClipGuidance(components, family.text_encoders[0], family.autoencoder)
        if components.native:
            for network in {
                family.network,
                *(text_encoder.network for text_encoder in family.text_encoders),
            }:
                if isinstance(network, torch.nn.Module):
                    pack_linears(network)
        _dry_run(family)
    if family.device.type != "cuda":
        return ImageEngine(family, clip_guidance, tuple(loras), step_cache)
    from latentgate_models.image import gpu

    gpu.use_triton_group_norm(family)
    pixels = min(gpu.fitting_pixels(family, share), MAX_ROW_PIXELS)
    if not loras:  # their hooks choose in Python whether to act
        gpu.accelerate(family)
    return ImageEngine(family, clip_guidance, tuple(loras), step_cache, pixels, AsyncDecoder())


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
    family.autoencoder.decode(family.predict(x, one, family.unconditional(), one).float())
