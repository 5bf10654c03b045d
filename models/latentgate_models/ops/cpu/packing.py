"""Lays weights out as the panels that `linear` reads."""

import math
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor
from torch.nn.functional import pad

from latentgate_models.ops.cpu.kernels.matmul import TINY
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import LANES

PAIRS = torch.int32  # each holds two bfloat16 numbers that are neighbours in depth
# It pays only where adders have pipes of their own. Intel's share the multipliers'.
WINOGRAD = LANES == 16 and binding.get_host_cpu_name().startswith("znver")
DEEP = 256  # in a shallower matmul, balancing the rows costs more than it saves
SLICE = 32 * PANEL  # columns packed at once, so that temporaries stay small


class Packed(NamedTuple):
    panels: Tensor  # [experts, panels, depth or pairs of it, PANEL]
    affine: Tensor  # [experts, panels, (scale, bias, correction), PANEL]
    depth: int
    balanced: bool  # for Winograd's inner product; see `kernels.matmul`

    def columns(self, chosen: list[int]) -> Tensor:
        """The first expert's, in float32: [chosen, depth]."""
        panel, column = map(torch.from_numpy, np.divmod(np.array(chosen, np.int64), PANEL))
        rows = self.panels[0, panel, :, column]
        if rows.dtype == PAIRS:
            rows = rows.contiguous().view(torch.bfloat16)[:, : self.depth]
        return rows * self.affine[0, panel, :1, column]


def pack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None, arena: Arena) -> Packed:
    """With no `dtype`, the weights keep their precision."""
    weight = weight.detach().reshape(-1, *weight.shape[-2:])
    experts, columns, depth = weight.shape
    if not dtype:
        dtype = weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32
    balanced = WINOGRAD and dtype == torch.bfloat16 and depth >= DEEP and depth % 4 == 0
    count, lines = math.ceil(columns / PANEL), math.ceil(depth / 2) if dtype == PAIRS else depth
    panels = arena.zeros((experts, count, lines, PANEL), dtype)
    affine = torch.zeros(experts, count * PANEL, 3)
    affine[:, :, 0], affine[:, :columns, 1] = 1, 0 if bias is None else bias.detach()
    for start in range(0, columns, SLICE):
        part = weight[:, start : start + SLICE]
        part = pad(part, (0, 0, 0, -part.shape[1] % PANEL))
        scales, _, correction = affine[:, start : start + SLICE].split(1, -1)
        if dtype == torch.int8:  # symmetric
            scales[:] = part.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127
            part = (part / scales).round()
        elif dtype == PAIRS:
            part = pad(part.bfloat16(), (0, depth % 2)).contiguous().view(PAIRS)
        elif balanced:  # by a power of two, which loses nothing
            part = part.float()
            scales[:] = (part.norm(dim=-1, keepdim=True) / depth**0.5 + TINY).log2().floor().exp2()
            part /= scales
            correction[:] = (part[..., ::4] * part[..., 1::4]).sum(-1, keepdim=True)
        panels[:, start // PANEL : (start + SLICE) // PANEL] = part.unflatten(1, (-1, PANEL)).mT
    return Packed(panels, affine.unflatten(1, (-1, PANEL)).mT.contiguous(), depth, balanced)
