"""LoRA adapters in PEFT's format. They stay apart from the base weights, which all share."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.loader.lora import LoraLayer, read_lora
from latentgate_models.ops import Ops, Weight

PEFT_DEFAULT_ALPHA = 8
WRAPPERS = "base_model", "model", "language_model"

LoraSegments = tuple[tuple[str, int, int], ...]  # (adapter, first row, end row)


class LowRank(NamedTuple):
    """y += (x downᵀ) upᵀ"""

    down: Weight
    up: Weight
    rank: int

    def add(self, ops: Ops, x: Tensor, narrow: Tensor, out: Tensor) -> None:
        """`narrow` is room for [rows, rank]."""
        ops.linear(x, self.down, narrow)
        ops.linear(narrow, self.up, out, add=True)


class Adapter:
    def __init__(self, folder: Path) -> None:
        file = folder / "adapter_model.safetensors"
        layers, config = read_lora(file, str(folder), PEFT_DEFAULT_ALPHA)
        if "peft_type" not in config:
            raise LoadError(f"{folder} is not a PEFT adapter: no adapter_config.json has peft_type")
        self.unused = {_short(name): layer for name, layer in layers.items()}

    def check_all_used(self, name: str) -> None:
        if self.unused:
            raise LoadError(
                f"the adapter {name} changes {min(self.unused)}, which is not supported"
            )

    def fuse(self, modules: Mapping[str, torch.Size], ops: Ops) -> LowRank | None:
        """One change for projections that share an input, given as name -> [columns, depth]."""
        downs, ups = [], []
        for module, (columns, depth) in modules.items():
            absent = LoraLayer(torch.empty(0, depth), torch.empty(columns, 0), 1.0)
            down, up, scale = self.unused.pop(_short(module), absent)
            if (len(up), down.shape[1], up.shape[1]) != (columns, depth, len(down)):
                raise LoadError(f"an adapter's {module} has another size than this model's")
            downs.append(down.float())
            ups.append(up.float() * scale)
        if not (rank := sum(map(len, downs))):
            return None
        pair = torch.cat(downs), torch.block_diag(*ups)
        return LowRank(ops.pack(pair[0], exact=True), ops.pack(pair[1], exact=True), rank)


def lora_segments(adapters: Sequence[str | None], rows: Sequence[int]) -> LoraSegments:
    """From each span's adapter and number of rows."""
    segments, first = [], 0
    for adapter, group in groupby(zip(adapters, rows, strict=True), lambda pair: pair[0]):
        end = first + sum(count for _, count in group)
        if adapter and end > first:
            segments.append((adapter, first, end))
        first = end
    return tuple(segments)


def _short(module: str) -> str:
    """A layer's name, the same whether or not a multimodal network is around its decoder."""
    return ".".join(part for part in module.split(".") if part not in WRAPPERS)
