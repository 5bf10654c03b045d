"""LoRA adapters in PEFT's format. They stay apart from the base weights, which all share."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops, Weight

# Variants that add no tensor of their own, and so would otherwise go unnoticed.
VARIANTS = "alora_invocation_tokens", "layer_replication", "fan_in_fan_out", "use_qalora"
# These initializations change the base weights too, which the adapter's file does not hold.
REBASING = "pissa", "olora", "corda", "loftq", "lora_ga"


class LowRank(NamedTuple):
    """y += (x downᵀ) upᵀ"""

    down: Weight
    up: Weight
    rank: int


class Adapter:
    def __init__(self, folder: Path) -> None:
        try:
            self._config = json.loads((folder / "adapter_config.json").read_bytes())
            tensors = load_file(folder / "adapter_model.safetensors")
        except (OSError, ValueError, SafetensorError) as error:
            raise LoadError(f"{folder} is not a PEFT adapter in safetensors: {error}") from None
        kind = self._config.get("peft_type")
        if (
            odd := [kind]
            if kind != "LORA"
            else [name for name in VARIANTS if self._config.get(name)]
        ):
            raise LoadError(f"{folder} uses {odd[0]}; only plain LoRA is supported")
        if (start := str(self._config.get("init_lora_weights"))).lower().startswith(REBASING):
            raise LoadError(
                f"{folder} has init_lora_weights {start}, which changes the base weights: "
                "have PEFT convert it to plain LoRA"
            )
        self.unused = {name.removeprefix("base_model.model."): t for name, t in tensors.items()}

    def fuse(self, modules: Mapping[str, torch.Size], ops: Ops) -> LowRank | None:
        """One change for projections that share an input, given as name -> [columns, depth]."""
        downs, ups = [], []
        for module, (columns, depth) in modules.items():
            down = self.unused.pop(f"{module}.lora_A.weight", torch.empty(0, depth)).float()
            up = self.unused.pop(f"{module}.lora_B.weight", torch.empty(columns, 0)).float()
            if (len(up), down.shape[1], up.shape[1]) != (columns, depth, len(down)):
                raise LoadError(f"an adapter's {module} has another size than this model's")
            downs.append(down)
            ups.append(up * self._scale(module, len(down) or 1))
        if not (rank := sum(map(len, downs))):
            return None
        pair = torch.cat(downs), torch.block_diag(*ups)
        return LowRank(ops.pack(pair[0], exact=True), ops.pack(pair[1], exact=True), rank)

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        own = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
