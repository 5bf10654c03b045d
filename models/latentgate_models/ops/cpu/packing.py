"""Lays weights out as the panels that `linear` reads, in the precision that was asked for."""

import logging
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from latentgate_models.ops.cpu.kernels.quantized import pack_int16
from latentgate_models.ops.cpu.quantized.int16 import HAS_INT16, Int16Panels, block_shape
from latentgate_models.ops.cpu.quantized.packing import QuantizedPanels, pack_quantized
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.cpu.runtime.program import Program
from latentgate_models.ops.cpu.runtime.thread_pool import ThreadPool
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import HAS_BF16
from latentgate_models.ops.formats import Matrix, Quantized, dequantize, parts_of
from latentgate_models.ops.rounding import Precision, round_weight

logger = logging.getLogger(__name__)

PAIRS = torch.int32  # each holds two bfloat16 numbers that are neighbours in depth
INT_PAIRS = torch.uint32  # the same with int16
SLICE = 32 * PANEL  # columns packed at once, so that temporaries stay small

# Plain ones are [experts, panels, depth or pairs of it, PANEL].
Panels = Tensor | Int16Panels | QuantizedPanels


class Part(NamedTuple):
    """Consecutive columns of one format."""

    weights: Panels
    bias: Tensor  # [experts, panels, PANEL]
    columns: slice

    @property
    def cache_dtype(self) -> torch.dtype:
        """The fastest for a KV cache that is no coarser than the rows that this part multiplies."""
        if isinstance(self.weights, Tensor):
            return PAIRS if self.weights.dtype == PAIRS else torch.float32
        if HAS_BF16 and isinstance(self.weights, QuantizedPanels):
            return PAIRS
        return INT_PAIRS if HAS_INT16 else torch.float32

    @property
    def nbytes(self) -> int:
        return (self.weights if isinstance(self.weights, Tensor) else self.weights.panels).nbytes

    def read(self, expert: int, chosen: np.ndarray, depth: int) -> Tensor:
        if not isinstance(self.weights, Tensor):
            return self.weights.columns(expert, chosen, depth)
        panel, column = map(torch.from_numpy, np.divmod(chosen, PANEL))
        rows = self.weights[expert, panel, :, column].contiguous()
        return (rows.view(torch.bfloat16)[:, :depth] if rows.dtype == PAIRS else rows).float()


class Packed(NamedTuple):
    parts: list[Part]
    depth: int
    exact: bool = False  # as in `Ops.pack`

    def columns(self, chosen: list[int]) -> Tensor:
        """The first expert's, in float32: [chosen, depth]."""
        wanted, count = np.array(chosen, np.int64), self.parts[-1].columns.stop
        if not all(0 <= column < count for column in chosen):
            raise IndexError("the table has no such token")
        if len(self.parts) == 1 and chosen:
            return self.parts[0].read(0, wanted, self.depth).contiguous()
        rows = torch.empty(len(chosen), self.depth)
        for part in self.parts:
            own = (part.columns.start <= wanted) & (wanted < part.columns.stop)
            if own.any():
                columns = wanted[own] - part.columns.start
                rows.numpy()[own] = part.read(0, columns, self.depth).numpy()
        return rows


def pack(
    weight: Matrix, bias: Tensor | None, precision: Precision, arena: Arena, pool: ThreadPool
) -> Packed:
    parts, end, experts = [], 0, math.prod(weight.shape[:-2])
    for part in parts_of(weight):
        count = part.shape[-2]
        columns, end = slice(end, end + count), end + count
        biases = torch.zeros(experts, math.ceil(count / PANEL) * PANEL)
        biases[:, :count] = 0 if bias is None else bias.detach()[..., columns]
        parts.append(
            Part(_panels(part, precision, arena, pool), biases.view(experts, -1, PANEL), columns)
        )
    return Packed(parts, weight.shape[-1])


def _panels(
    weight: Tensor | Quantized, precision: Precision, arena: Arena, pool: ThreadPool
) -> Panels:
    weight = round_weight(weight, precision)
    if isinstance(weight, Quantized) and precision != "none":
        if packed := pack_quantized(weight, arena):
            return packed
        _report_widening(weight.code, weight.block)
    plain = dequantize(weight).detach().reshape(-1, *weight.shape[-2:])
    dtype = plain.dtype if plain.dtype in (torch.bfloat16, torch.float16) else torch.float32
    if precision == "bf16" or (precision != "none" and dtype == torch.bfloat16 and HAS_BF16):
        dtype = PAIRS
    elif precision != "none" and dtype != torch.float32 and HAS_INT16:
        return _int16_panels(plain.contiguous(), arena, pool)
    return _plain_panels(plain, dtype, arena)


def _int16_panels(weight: Tensor, arena: Arena, pool: ThreadPool) -> Int16Panels:
    (experts, columns, depth), program = weight.shape, Program()
    count, blocks = math.ceil(columns / PANEL), block_shape(depth)
    panels = arena.zeros((experts, count, *blocks, PANEL), torch.int32)
    scratch = torch.empty(pool.threads, math.prod(blocks) + 1024, dtype=torch.int32)  # a page apart
    program.add(pack_int16, experts * count, weight, scratch, panels)
    pool.run(program)
    return Int16Panels(panels)


def _plain_panels(weight: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    experts, columns, depth = weight.shape
    count, lines = math.ceil(columns / PANEL), math.ceil(depth / 2) if dtype == PAIRS else depth
    panels = arena.zeros((experts, count, lines, PANEL), dtype)
    for start in range(0, columns, SLICE):
        part = weight[:, start : start + SLICE]
        part = pad(part, (0, 0, 0, -part.shape[1] % PANEL))
        if dtype == PAIRS:
            part = pad(part.bfloat16(), (0, depth % 2)).contiguous().view(PAIRS)
        panels[:, start // PANEL : (start + SLICE) // PANEL] = part.unflatten(1, (-1, PANEL)).mT
    return panels


@cache
def _report_widening(code: str, block: int) -> None:
    logger.warning("%s weights in blocks of %d have no kernel: widened to float32", code, block)
