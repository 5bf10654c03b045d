"""LoRA adapters. The base weights never change: an adapter adds its term beside each layer."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from latentgate_models.contract import LoadError
from latentgate_models.loader.lora import read_lora

# kohya's names for the text encoders.
PREFIXES = {
    "lora_te_": "text_encoder_",
    "lora_te1_": "text_encoder_",
    "lora_te2_": "text_encoder_2_",
}

# Prompts are encoded on one thread while another denoises, each with its own adapter.
_active: ContextVar[str | None] = ContextVar("adapter", default=None)


@contextmanager
def using(adapter: str | None) -> Iterator[None]:
    token = _active.set(adapter)
    try:
        yield
    finally:
        _active.reset(token)


def attach(name: str, path: Path, networks: Mapping[str, nn.Module], device: torch.device) -> None:
    """Make the adapter in `path`, a safetensors file or a folder with one, act under `using`."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) != 1 or files[0].suffix != ".safetensors" or not files[0].is_file():
        raise LoadError(f"LoRA {name}: {path} must be a .safetensors file, or a folder with one")
    denoiser = "unet" if "unet" in networks else "transformer"
    layers = {
        _flat(f"{component}.{place}", denoiser): layer
        for component, network in networks.items()
        for place, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    for place, (down, up, scale) in read_lora(files[0], f"LoRA {name}").layers.items():
        if (layer := layers.get(_flat(place, denoiser))) is None:
            raise LoadError(f"LoRA {name} adapts {place}, which is not a layer of this model")
        if (len(up), down[0].numel()) != layer.weight.flatten(1).shape:
            raise LoadError(f"LoRA {name} was made for a model of another size: see {place}")
        down = down.reshape(-1, *layer.weight.shape[1:]).to(device, layer.weight.dtype)
        up = (up.float() * scale).flatten(1).to(device, layer.weight.dtype)
        layer.register_forward_hook(partial(_add, name, down, up))


def _flat(place: str, denoiser: str) -> str:
    """One spelling of a layer's name, whichever tool wrote it."""
    flat = place.replace(".", "_").replace("_text_model_", "_")
    for prefix, component in PREFIXES.items():
        flat = flat.replace(prefix, component)
    return re.sub("^(base_model_model|lora_unet|lora_transformer)_", f"{denoiser}_", flat)


def _add(name: str, down: Tensor, up: Tensor, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    if _active.get() != name:
        return output
    if isinstance(layer, nn.Linear):
        return output + F.linear(F.linear(inputs[0], down), up)
    narrow = F.conv2d(inputs[0], down, None, layer.stride, layer.padding, layer.dilation)
    return output + F.conv2d(narrow, up[:, :, None, None])
