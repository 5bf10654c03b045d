"""Which of a diffusers pipeline's weight files are loaded, and so worth a download."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from latentgate_models.loader.safetensors import WEIGHTS

INDEX = "model_index.json"
LEFT_OUT = "safety_checker", "feature_extractor", "watermarker"  # components that never run
TOWER = "image_tower"  # the folder of a CLIP image tower that takes pixels in [-1, 1]
NAME = re.compile(
    r"(diffusion_pytorch_)?model(\.(?P<before>fp16|bf16))?"
    r"(-\d+-of-(?P<shards>\d+))?(\.(?P<after>fp16|bf16))?\.safetensors"
)


def t5_component(index: Mapping[str, Any]) -> str:
    """The name under which a pipeline has T5's encoder, if it has."""
    t5 = ["transformers", "T5EncoderModel"]
    return next((name for name, entry in index.items() if entry == t5), "")


def takes_sixteen_bits(device: str, quantize: str) -> bool:
    """Whether a 16-bit variant will do. Only a CPU, and only if asked, stays in float32."""
    return device != "cpu" or quantize != "none"


def choose_variant(
    folder: Path, names: Iterable[str], sixteen_bits: bool = False
) -> tuple[str | None, list[str]]:
    """One component's variant and its files, of those in `names`.

    Where `sixteen_bits` will do, one that is wholly in `folder` comes first, and then one of that
    size. Elsewhere the default does, which may have more.
    """
    order = ["bf16", "fp16", None] if sixteen_bits else [None, "fp16", "bf16"]
    variants = defaultdict(list)
    for match in filter(None, map(NAME.fullmatch, sorted(names))):
        variants[match["before"] or match["after"], int(match["shards"] or 1)].append(match[0])

    def cost(key: tuple[str | None, int]) -> tuple[bool, int, int]:
        variant, shards = key
        at_hand = sum((folder / name).exists() for name in variants[key]) >= shards
        loses = variant is not None and not sixteen_bits
        return loses or not at_hand, order.index(variant), shards

    best = min(variants, key=cost, default=(None, 1))
    return best[0], variants[best]


def needed_files(
    folder: Path, names: list[str], replaced: Collection[str] = (), sixteen_bits: bool = False
) -> list[str]:
    """`folder` holds the pipeline's index. `replaced` components come from other files."""
    index = json.loads((folder / INDEX).read_bytes())
    parts = {name for name, entry in index.items() if isinstance(entry, list) and any(entry)}
    weights = defaultdict(list)
    for name in names:
        if name.endswith(WEIGHTS):
            weights[name.rpartition("/")[0]].append(name.rpartition("/")[2])
    # The earliest pipelines keep their one network beside the index.
    places = (parts | {TOWER}) & weights.keys() or {""}
    needed = [name for name in names if not name.endswith(WEIGHTS)]
    for place in sorted(places - {*LEFT_OUT, *replaced}):
        _, files = choose_variant(folder / place, weights[place], sixteen_bits)
        needed += [f"{place}/{file}".lstrip("/") for file in files]
    return needed
