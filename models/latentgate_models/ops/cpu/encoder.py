"""A text encoder's layers on the CPU kernels. Each is [rows, ...], in float32."""

import math

import torch
from torch import Tensor, nn

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.kernels import dit, encoder
from latentgate_models.ops.cpu.kernels.dit import TOKEN_TILE
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import LANES


class LayerNorm(nn.Module):
    def __init__(self, ops: CpuOps, norm: nn.LayerNorm) -> None:
        super().__init__()
        self._ops, self._eps, self._gain = ops, norm.eps, norm.weight[None] - 1
        self._shift = torch.zeros_like(self._gain) if norm.bias is None else norm.bias[None]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(1, -1, x.shape[-1]).contiguous()
        out, tiles = torch.empty_like(rows), math.ceil(rows.shape[1] / TOKEN_TILE)
        self._ops._launch(dit.modulate, tiles, rows, self._shift, self._gain, self._eps, out)
        return out.view(x.shape)


class Gelu(nn.Module):
    def __init__(self, ops: CpuOps) -> None:
        super().__init__()
        self._ops = ops

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty_like(rows)
        self._ops._launch(encoder.gelu, math.ceil(len(rows) / TOKEN_TILE), rows, out)
        return out.view(x.shape)


def attention(ops: CpuOps, q: Tensor, k: Tensor, v: Tensor, starts: list[int]) -> Tensor:
    """Bidirectional within each input. `starts` ends with the number of rows."""
    (_, heads, head_dim), threads, array = q.shape, ops._pool.threads, ops._workspace.array
    longest = max(map(int.__sub__, starts[1:], starts))
    across, deep = math.ceil(longest / PANEL), math.ceil(head_dim / PANEL)
    out = q.new_empty(q.shape)
    ops._launch(
        encoder.attend,
        (len(starts) - 1) * heads,
        *(q[None], k[None], v[None], torch.tensor(starts, dtype=torch.int32), out[None]),
        array("keys", threads, 1, across, head_dim, PANEL),
        array("values", threads, 1, deep, longest, PANEL),
        array("scores", threads, TOKEN_TILE, (across + deep) * PANEL + LANES),
    )
    return out
