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


class EncoderOps(CpuOps):
    def affine_norm(self, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        """layer_norm(x) (1 + gain) + shift, both of which are [1, width]."""
        rows = x.reshape(1, -1, x.shape[-1]).contiguous()
        out, tiles = torch.empty_like(rows), math.ceil(rows.shape[1] / TOKEN_TILE)
        self._launch(dit.modulate, tiles, rows, shift, gain, eps, out)
        return out.view(x.shape)

    def gelu_of(self, x: Tensor, tanh: bool) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out, tiles = torch.empty_like(rows), math.ceil(len(rows) / TOKEN_TILE)
        self._launch(encoder.gelu_tanh if tanh else encoder.gelu, tiles, rows, out)
        return out.view(x.shape)

    def bidirectional_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: list[int], scale: float | None = None
    ) -> Tensor:
        """Within each input. `starts` ends with the number of rows."""
        if scale and abs((factor := scale * q.shape[2] ** 0.5) - 1) > 1e-6:
            q = q * factor
        (_, heads, head_dim), array = q.shape, self._workspace.array
        longest = max(map(int.__sub__, starts[1:], starts))
        across, deep = math.ceil(longest / PANEL), math.ceil(head_dim / PANEL)
        out = q.new_empty(q.shape)
        self._launch(
            encoder.attend,
            (len(starts) - 1) * heads,
            *(q[None], k[None], v[None], torch.tensor(starts, dtype=torch.int32), out[None]),
            array("keys", self.threads, 1, across, head_dim, PANEL),
            array("values", self.threads, 1, deep, longest, PANEL),
            array("scores", self.threads, TOKEN_TILE, (across + deep) * PANEL + LANES),
        )
        return out


class BackgroundOps(EncoderOps):
    """For another thread. Its kernels have threads of their own, so no step waits for one.

    Weights keep their stored precision, as they do in the vision towers of quantized downloads.
    """

    def __init__(self, ops: CpuOps) -> None:
        precision = ops.precision if ops.precision in ("none", "bf16") else "auto"
        super().__init__(ops.threads, precision)
        self._pool = _background_pool(ops.threads)


def swap_layers(network: nn.Module, ops: EncoderOps) -> None:
    for name, module in list(network.named_modules(remove_duplicate=False)):
        kind = type(module).__name__
        if type(module) is nn.LayerNorm and module.elementwise_affine and module.weight.ndim == 1:
            network.set_submodule(name, LayerNorm(ops, module))
        elif kind in ("GELUActivation", "GELUTanh"):
            network.set_submodule(name, Gelu(ops, tanh=kind == "GELUTanh"))


class LayerNorm(nn.Module):
    def __init__(self, ops: EncoderOps, norm: nn.LayerNorm) -> None:
        super().__init__()
        self._ops, self._eps, self._gain = ops, norm.eps, norm.weight[None] - 1
        self._shift = torch.zeros_like(self._gain) if norm.bias is None else norm.bias[None]

    def forward(self, x: Tensor) -> Tensor:
        return self._ops.affine_norm(x, self._gain, self._shift, self._eps)


class Gelu(nn.Module):
    def __init__(self, ops: EncoderOps, tanh: bool) -> None:
        super().__init__()
        self._ops, self._tanh = ops, tanh

    def forward(self, x: Tensor) -> Tensor:
        return self._ops.gelu_of(x, self._tanh)
