"""The settings that a request gets where it names none."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from latentgate_models.contract import LoadError
from latentgate_models.contract.image_limits import MAX_SCALE, MAX_STEPS
from latentgate_models.image.components import Components
from latentgate_models.image.sampling.samplers import SAMPLERS

# From the model cards. No file of these checkpoints says that they are distilled, and SD3.5 Large
# Turbo has the configs of SD3.5 Large, so only the name tells.
DISTILLED = {
    "sdturbo": {"num_inference_steps": 1, "guidance_scale": 0},
    "sdxlturbo": {"num_inference_steps": 1, "guidance_scale": 0},
    "sd35largeturbo": {"num_inference_steps": 4, "guidance_scale": 0},
    "zimageturbo": {"num_inference_steps": 8, "guidance_scale": 0},
}


class Defaults(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    num_inference_steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_STEPS)] = 50
    guidance_scale: Annotated[float, msgspec.Meta(ge=0, le=MAX_SCALE)] = 1.0
    sampler: str | None = None  # None follows the checkpoint's scheduler
    max_sequence_length: Annotated[int, msgspec.Meta(ge=0)] = 0  # of an encoder that is no CLIP


def read_defaults(components: Components, family_defaults: Defaults) -> Defaults:
    """`family_defaults`, under the model card's, the checkpoint's and the operator's."""
    chosen = msgspec.structs.asdict(family_defaults) | configured(components)
    try:
        defaults = msgspec.convert(chosen, Defaults)
    except msgspec.ValidationError as error:
        known = ", ".join(Defaults.__struct_fields__)
        raise LoadError(f"generation config: {error}. An image model takes {known}") from None
    if defaults.sampler not in (None, *SAMPLERS):
        raise LoadError(f"generation config: sampler must be one of {', '.join(SAMPLERS)}")
    return defaults


def configured(components: Components) -> dict[str, Any]:
    card: dict[str, Any] = next((DISTILLED[n] for n in _names(components) if n in DISTILLED), {})
    return card | components.generation_config()


def _names(components: Components) -> Iterator[str]:
    """What the checkpoint's folder is called, and what it was saved from, in one spelling."""
    for path in (
        components.folder,
        components.folder.resolve(),
        Path(components.index.get("_name_or_path") or ""),
    ):
        # The hub's cache is laid out as models--OWNER--NAME/snapshots/REVISION.
        name = (path.parent.parent if path.parent.name == "snapshots" else path).name
        yield re.sub("[^a-z0-9]", "", name.rpartition("--")[2].lower()).replace(
            "stablediffusion", "sd"
        )
