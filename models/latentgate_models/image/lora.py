"""LoRA adapters. The base weights never change: an adapter adds its term beside each layer."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from latentgate_models.contract import LoadError

# peft's and diffusers' names for the parts of a layer's adapter, and kohya's.
KEY = re.compile(r"(?P<layer>.+)\.(?P<role>(lora_[AB]|lora[._](down|up))\.weight|alpha)")
PREFIXES = {
    "lora_te_": "text_encoder_",
    "lora_te1_": "text_encoder_",
    "lora_te2_": "text_encoder_2_",
}
# peft's options that change the result and leave no tensor of their own in the file.
UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)

# Prompts are encoded on one thread while another denoises, each with its own adapter.
_active: ContextVar[str | None] = ContextVar("adapter", default=None)


@contextmanager
def using(adapter: str | None) -> Iterator[None]:
    token = _active.set(adapter)
    try:
        yield
    finally:
        _active.reset(token)


def attach(name: str, path: Path, networks: Mapping[str, nn.Module]) -> None:
    """Make the adapter in `path`, a safetensors file or a folder with one, act under `using`."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) != 1 or files[0].suffix != ".safetensors" or not files[0].is_file():
        raise LoadError(f"LoRA {name}: {path} must be a .safetensors file, or a folder with one")
    denoiser = "unet" if "unet" in networks else "transformer"
    layers = {
        _flat(f"{part}.{place}", denoiser): layer
        for part, network in networks.items()
        for place, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    tensors, options = _read(name, files[0])
    for place, found in tensors.items():
        layer, down, up = layers.get(_flat(place, denoiser)), found.get("down"), found.get("up")
        if layer is None or down is None or up is None:
            raise LoadError(f"LoRA {name} adapts {place}, which is not a layer of this model")
        if (len(up), down[0].numel()) != layer.weight.flatten(1).shape:
            raise LoadError(f"LoRA {name} was made for a model of another size: see {place}")
        scale = (
            found["alpha"] / len(down) if "alpha" in found else _scale(place, len(down), options)
        )
        down = down.reshape(-1, *layer.weight.shape[1:]).to(layer.weight)
        up = (up.float() * scale).flatten(1).to(layer.weight)
        layer.register_forward_hook(partial(_add, name, down, up))


def _read(name: str, file: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Each layer's tensors by role, and the options that the adapter was trained with."""
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(file, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            if not (match := KEY.fullmatch(key)):
                raise LoadError(f"LoRA {name} holds {key}, which is not part of a plain LoRA")
            role = match["role"]
            role = role if role == "alpha" else "down" if re.search("_A|down", role) else "up"
            tensors[match["layer"]][role] = stored.get_tensor(key)
        options = json.loads((stored.metadata() or {}).get("lora_adapter_metadata", "{}"))
    if (beside := file.with_name("adapter_config.json")).exists():
        options = json.loads(beside.read_bytes())
    for key, value in options.items():
        option = key.rpartition(".")[2]
        if (option in UNSUPPORTED and value) or (
            option == "init_lora_weights" and CHANGES_BASE.match(str(value))
        ):
            raise LoadError(
                f"LoRA {name} was trained with {option}: {value}, which is not supported"
            )
    return tensors, options


def _scale(place: str, rank: int, options: dict[str, Any]) -> float:
    def option(key: str, default: Any) -> Any:  # diffusers puts the part's name before each
        return options.get(f"{place.partition('.')[0]}.{key}", options.get(key, default))

    patterns = option("alpha_pattern", None) or {}
    module = re.sub(r"^(base_model\.model|unet|transformer|text_encoder(_\d)?)\.", "", place)
    special = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module))
    alpha = next(special, option("lora_alpha", rank))
    return alpha / (math.sqrt(rank) if option("use_rslora", False) else rank)


def _flat(place: str, denoiser: str) -> str:
    """One spelling of a layer's name, whichever tool wrote it."""
    flat = place.replace(".", "_").replace("_text_model_", "_")
    for prefix, part in PREFIXES.items():
        flat = flat.replace(prefix, part)
    return re.sub("^(base_model_model|lora_unet|lora_transformer)_", f"{denoiser}_", flat)


def _add(name: str, down: Tensor, up: Tensor, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    if _active.get() != name:
        return output
    if isinstance(layer, nn.Linear):
        return output + F.linear(F.linear(inputs[0], down), up)
    narrow = F.conv2d(inputs[0], down, None, layer.stride, layer.padding, layer.dilation)
    return output + F.conv2d(narrow, up[:, :, None, None])
