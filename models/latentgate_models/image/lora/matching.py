"""Finds the layers that a LoRA file adapts, whichever trainer named them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

from latentgate_models.contract import LoadError
from latentgate_models.image.components import DENOISERS, Components
from latentgate_models.loader.lora import KEY, read_lora
from latentgate_models.ops.layer import PackedLinear

# What trainers write before a layer's name, with dots as underscores.
DENOISER = re.compile(
    "^(base_model_model_|(model_)?diffusion_model_|(lora_)?(unet|transformer)_(?!blocks_))+"
)
ENCODER = re.compile(
    r"(lora_te(?P<kohya>\d?)|text_encoder(_(?P<diffusers>\d))?"
    r"|text_encoders_(?P<comfy>clip_l|clip_g|t5xxl)_transformer)_"
)
XLABS = re.compile(r"(?<=\d\.)processor\.(qkv|proj)_lora([12])$")


class Term(NamedTuple):
    """y += (x downᵀ) upᵀ"""

    down: Tensor  # [rank, inputs, ...]
    up: Tensor  # [outputs, rank]


Place = tuple[str, str]  # a component, and a layer's name within it


def read_terms(name: str, path: Path, components: Components) -> dict[Place, Term]:
    """`path` is a safetensors file, or a folder with one. Each of its tensors is used."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) != 1 or files[0].suffix != ".safetensors" or not files[0].is_file():
        raise LoadError(f"LoRA {name}: {path} must be a .safetensors file, or a folder with one")
    layers, terms = _Layers(components), dict[Place, Term]()
    for stored, (down, up, scale) in read_lora(files[0], f"LoRA {name}").layers.items():
        if not (targets := layers.targets(stored, len(up))):
            raise LoadError(f"LoRA {name} adapts {stored}, which is not a layer of this model")
        for place, rows in targets.items():
            layer: Any = components.networks[place[0]].get_submodule(place[1])
            shape = layer.weight.shape
            fitting = (shape[0], len(down), shape[1:].numel())
            if (len(rows), up[0].numel(), down[0].numel()) != fitting:
                raise LoadError(f"LoRA {name} was made for a model of another size: see {stored}")
            if place in terms:
                raise LoadError(f"LoRA {name} adapts {'.'.join(place)} under two names")
            matrices = down.reshape(-1, *shape[1:]), up.float().flatten(1)[rows] * scale
            terms[place] = Term(*(m.to(components.device, components.dtype) for m in matrices))
    if not terms:
        raise LoadError(f"LoRA {name} holds no tensors")
    return terms


class _Layers:
    """The model's layers. Names are compared with underscores for dots, as kohya writes them."""

    def __init__(self, components: Components) -> None:
        networks = self._networks = components.networks
        self._pipeline: Any = getattr(diffusers, components.index["_class_name"], None)
        self._denoiser = next((name for name in DENOISERS if name in networks), "")
        self._t5 = components.t5
        self._places = {
            (component, _plain(name)): (component, name)
            for component, network in networks.items()
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d | PackedLinear)
        }

    def targets(self, stored: str, outputs: int) -> Mapping[Place, Tensor]:
        """The layers that a file's layer stands for, and which of its outputs each takes."""
        if place := self._find(stored):
            return {place: torch.arange(outputs)}
        for probe in _probes(stored, outputs):
            found = {self._find(name): rows for name, rows in self._converted(probe)}
            rows = sorted(row for each in found.values() for row in each.tolist())
            if None not in found and rows == list(range(outputs)):
                return {place: rows for place, rows in found.items() if place}
        return {}

    def _find(self, stored: str) -> Place | None:
        flat = stored.replace(".", "_")
        if encoder := ENCODER.match(flat):
            number = encoder["kohya"] or encoder["diffusers"] or "1"
            component = f"text_encoder_{number}".removesuffix("_1")
            if encoder["comfy"] == "clip_g":
                component = "text_encoder_2"
            elif encoder["comfy"] == "t5xxl" or encoder["kohya"] == "3":
                component = self._t5
            # Older diffusers gave CLIP's projections the names of its own.
            name = re.sub("(?<=self_attn_)to_(q|k|v|out)$", r"\1_proj", flat[encoder.end() :])
            return self._places.get((component, _plain(name)))
        return self._places.get((self._denoiser, _plain(DENOISER.sub("", flat))))

    def _converted(self, probe: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """diffusers knows the original layouts, whose layers are fused and named otherwise.

        Its converters drop what they do not know, and some alphas. So they are only asked where
        the numbered rows of one layer go.
        """
        config = getattr(self._networks.get(self._denoiser), "config", None)
        try:
            converted: Any = self._pipeline.lora_state_dict(probe, unet_config=config)
        except Exception:  # it has no converter, or that fails in its own way
            return
        for key, rows in (converted[0] if isinstance(converted, tuple) else converted).items():
            if (match := KEY.fullmatch(key)) and match["up"]:
                yield match["layer"], rows.flatten().long()


def _probes(stored: str, outputs: int) -> Iterator[dict[str, Tensor]]:
    """One layer of rank 1, as kohya and as ComfyUI would write it."""
    stored = XLABS.sub(lambda m: f"{'img' if m[2] == '1' else 'txt'}_attn.{m[1]}", stored)
    flat = DENOISER.sub("", stored.replace(".", "_"))
    down, up = torch.ones(1, 1), torch.arange(outputs).float()[:, None]
    name = f"lora_unet_{flat}"
    yield {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    name = f"diffusion_model.{stored[-len(flat) :]}"
    yield {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}


def _plain(name: str) -> str:
    """Without the parts that releases of transformers and diffusers have added or dropped."""
    return re.sub("^text_model_|processor_|(?<=to_out)_0$", "", name.replace(".", "_"))
