"""LoRA adapters in PEFT's format. They stay apart from the base weights, which all share."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from latentgate_models.contract import LoadError
from latentgate_models.loader.lora import LoraLayer, read_lora
from latentgate_models.ops import Ops, Weight

PEFT_DEFAULT_ALPHA = 8


class LowRank(NamedTuple):
    """y += (x downᵀ) upᵀ"""

    down: Weight
    up: Weight
    rank: int


class Adapter:
    def __init__(self, folder: Path) -> None:
        file = folder / "adapter_model.safetensors"
        layers, config = read_lora(file, str(folder), PEFT_DEFAULT_ALPHA)
        if "peft_type" not in config:
            raise LoadError(f"{folder} is not a PEFT adapter: no adapter_config.json has peft_type")
        if config.get("fan_in_fan_out"):
            raise LoadError(f"{folder} uses fan_in_fan_out; only plain LoRA is supported")
        self.unused = {name.removeprefix("base_model.model."): t for name, t in layers.items()}

    def fuse(self, modules: Mapping[str, torch.Size], ops: Ops) -> LowRank | None:
        """One change for projections that share an input, given as name -> [columns, depth]."""
        downs, ups = [], []
        for module, (columns, depth) in modules.items():
            absent = LoraLayer(torch.empty(0, depth), torch.empty(columns, 0), 1.0)
            down, up, scale = self.unused.pop(module, absent)
            if (len(up), down.shape[1], up.shape[1]) != (columns, depth, len(down)):
                raise LoadError(f"an adapter's {module} has another size than this model's")
            downs.append(down.float())
            ups.append(up.float() * scale)
        if not (rank := sum(map(len, downs))):
            return None
        pair = torch.cat(downs), torch.block_diag(*ups)
        return LowRank(ops.pack(pair[0], exact=True), ops.pack(pair[1], exact=True), rank)
