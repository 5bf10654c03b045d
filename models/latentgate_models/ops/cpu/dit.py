"""The CPU back end, with the operations of a DiT."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.kernels import dit
from latentgate_models.ops.cpu.kernels.dit import GELU, TOKEN_TILE
from latentgate_models.ops.cpu.packing import Packed
from latentgate_models.ops.cpu.quantized.packing import QuantizedPanels
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import LANES


class DitOps(CpuOps):
    def buffer(self, name: str, *shape: int) -> Tensor:
        """It keeps its address for as long as any recording that uses it."""
        return torch.from_numpy(self._workspace.array(name, *shape))

    def linear(self, x: Tensor, weight: Packed, out: Tensor, add: bool = False) -> None:
        """Integer weights round their rows to int8, which guidance magnifies until it shows.

        So at `auto`, a second product adds what that rounding would lose.
        """
        for part in weight.parts:
            panels, own, target = part.weights, weight._replace(parts=[part]), out[:, part.columns]
            layout = panels.layout if isinstance(panels, QuantizedPanels) else None
            if not layout or layout.code == "fp8" or self.precision != "auto":
                super().linear(x, own, target, add)
                continue
            high, low = self.buffer("split", 2, *x.shape)
            self._launch(dit.split, len(x), x, layout.group, high, low)
            unbiased = part._replace(bias=torch.zeros_like(part.bias))
            super().linear(high, own, target, add)
            super().linear(low, weight._replace(parts=[unbiased]), target, add=True)

    def modulate(self, x: Tensor, shift: Tensor, gain: Tensor, out: Tensor) -> None:
        self._launch(dit.modulate, _tiles(x), x, shift, gain, 1e-6, out)

    def add_gated(self, change: Tensor, gate: Tensor, x: Tensor) -> None:
        self._launch(dit.add_gated, _tiles(x), change, gate, x)

    def multiply(self, x: Tensor, factor: float) -> None:
        self._launch(dit.multiply, _tiles(x[None]), x, float(factor))

    def silu(self, x: Tensor) -> None:
        self._launch(dit.activate, _tiles(x[None]), x, 1.0, 0.0)

    def gelu(self, x: Tensor) -> None:
        self._launch(dit.activate, _tiles(x[None]), x, GELU, 0.044715 * GELU)

    def joint_attention(self, qkvs: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        """Each token attends to its image's tokens in all of `qkvs`.

        They are [images, tokens, 3, heads, head_dim]. Those beyond `outs` ask no queries.
        """
        images, _, _, heads, head_dim = qkvs[0].shape
        tokens, first = sum(qkv.shape[1] for qkv in qkvs), 0
        across, deep = math.ceil(tokens / PANEL), math.ceil(head_dim / PANEL)
        keys = self.buffer("keys", images, heads, across, head_dim, PANEL)
        values = self.buffer("values", images, heads, deep, tokens, PANEL)
        scores = self.buffer(
            "scores", self._pool.threads, TOKEN_TILE, (across + deep) * PANEL + LANES
        )
        for qkv in qkvs:
            _, k, v = qkv.unbind(2)
            self._launch(dit.pack_kv, images * heads, k, v, first, keys, values)
            first += qkv.shape[1]
        for qkv, out in zip(qkvs, outs, strict=False):
            q = qkv[:, :, 0]
            self._launch(dit.attend, heads * _tiles(q), q, keys, values, out.view(q.shape), scores)


def _tiles(x: Tensor) -> int:
    return x.shape[0] * math.ceil(x.shape[1] / TOKEN_TILE)
