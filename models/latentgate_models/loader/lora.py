"""Reads a LoRA file in any trainer's spelling, with the scale of each layer."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentgate_models.contract import LoadError

KEY = re.compile(
    r"""(?P<layer>.+?)(
        \.(?P<alpha>alpha)
        | (\.lora_|[._]lora\.|\.lora_linear_layer\.|(?<=_lora[12])\.)
          ((?P<down>A|down)|(?P<up>B|up))(\.default)?\.weight
    )""",
    re.VERBOSE,
)
# PEFT's options that change the result and leave no tensor of their own in the file.
UNSUPPORTED = "alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config"
# These initializations change the base weights too, which the adapter's file does not hold.
CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)


class LoraLayer(NamedTuple):
    """y += scale (x downᵀ) upᵀ"""

    down: Tensor  # [rank, inputs, ...]
    up: Tensor  # [outputs, rank, ...]
    scale: float


class Lora(NamedTuple):
    layers: dict[str, LoraLayer]  # by their names in the file
    config: dict[str, Any]  # adapter_config.json, or else the file's metadata


def read_lora(file: Path, subject: str, default_alpha: float | None = None) -> Lora:
    """`subject` names the adapter in refusals. With no alpha from anywhere, alpha is the rank."""
    try:
        with safe_open(file, "pt") as stored:
            tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
            config = json.loads((stored.metadata() or {}).get("lora_adapter_metadata", "{}"))
        if (beside := file.with_name("adapter_config.json")).exists():
            config = json.loads(beside.read_bytes())
    except (OSError, ValueError, SafetensorError) as error:
        raise LoadError(f"{subject} is not a PEFT adapter in safetensors: {error}") from None
    _check_config(subject, config)
    layers = {}
    for name, found in _by_layer(subject, tensors).items():
        if "down" not in found or "up" not in found:
            raise LoadError(f"{subject} lacks one of the two matrices of {name}")
        rank = len(found["down"]) or 1
        if "alpha" in found:
            scale = float(found["alpha"]) / rank
        else:
            scale = _scale(name, rank, config, default_alpha or rank)
        layers[name] = LoraLayer(found["down"], found["up"], scale)
    return Lora(layers, config)


def _check_config(subject: str, config: dict[str, Any]) -> None:
    for key, value in config.items():
        option = key.rpartition(".")[2]
        if (option in UNSUPPORTED and value) or (option == "peft_type" and value != "LORA"):
            raise LoadError(f"{subject} uses {option}: {value}; only plain LoRA is supported")
        if option == "init_lora_weights" and CHANGES_BASE.match(str(value)):
            raise LoadError(
                f"{subject} has init_lora_weights {value}, which changes the base weights: "
                "have PEFT convert it to plain LoRA"
            )


def _by_layer(subject: str, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Each layer's tensors by role: down, up or alpha."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := KEY.fullmatch(key)):
            raise LoadError(f"{subject} holds {key}, which is not part of a plain LoRA")
        role = next(role for role in ("down", "up", "alpha") if match[role])
        layers[match["layer"]][role] = tensor
    return layers


def _scale(layer: str, rank: int, config: dict[str, Any], default_alpha: float) -> float:
    def option(key: str, default: Any) -> Any:  # diffusers puts the component's name before each
        return config.get(f"{layer.partition('.')[0]}.{key}", config.get(key, default))

    patterns = option("alpha_pattern", None) or {}
    module = re.sub(r"^(base_model\.model|unet|transformer|text_encoder(_\d)?)\.", "", layer)
    own = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module))
    alpha = next(own, option("lora_alpha", default_alpha))
    return alpha / (math.sqrt(rank) if option("use_rslora", False) else rank)
