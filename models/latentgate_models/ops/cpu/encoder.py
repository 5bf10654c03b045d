"""A text or image encoder's layers on the CPU kernels. Each is [rows, ...], in float32."""

import math
from functools import cache

import torch
from torch import Tensor, nn

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.kernels import dit, encoder
from latentgate_models.ops.cpu.kernels.dit import TOKEN_TILE
from latentgate_models.ops.cpu.runtime.thread_pool import ThreadPool
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import LANES

_background_pool = cache(ThreadPool)


def background_ops(ops: CpuOps) -> CpuOps:
    """For another thread. Its kernels have threads of their own, so no step waits for one.

    Weights keep their stored precision, as they do in the vision towers of quantized downloads.
    """
    own = CpuOps(
        ops._pool.threads, ops._precision if ops._precision in ("none", "bf16") else "auto"
    )
    own._pool = _background_pool(ops._pool.threads)
    return own


def swap_layers(network: nn.Module, ops: CpuOps) -> None:
    for name, module in list(network.named_modules(remove_duplicate=False)):
        kind = type(module).__name__
        if type(module) is nn.LayerNorm and module.elementwise_affine and module.weight.ndim == 1:
            network.set_submodule(name, LayerNorm(ops, module))
        elif kind in ("GELUActivation", "GELUTanh"):
            network.set_submodule(name, Gelu(ops, tanh=kind == "GELUTanh"))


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
    def __init__(self, ops: CpuOps, tanh: bool) -> None:
        super().__init__()
        self._ops, self._kernel = ops, encoder.gelu_tanh if tanh else encoder.gelu

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty_like(rows)
        self._ops._launch(self._kernel, math.ceil(len(rows) / TOKEN_TILE), rows, out)
        return out.view(x.shape)


def attention(
    ops: CpuOps, q: Tensor, k: Tensor, v: Tensor, starts: list[int], scale: float | None = None
) -> Tensor:
    """Bidirectional within each input. `starts` ends with the number of rows."""
    if scale and abs((factor := scale * q.shape[2] ** 0.5) - 1) > 1e-6:
        q = q * factor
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
