"""Copies quantized weights into their panels' `Layout`, and reads single columns back."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from latentgate_models.ops.cpu.quantized.instructions import SIGNED
from latentgate_models.ops.cpu.quantized.layout import CHUNK, FP8_STEPS, Layout
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import LANES
from latentgate_models.ops.formats import Code, Quantized

SLICE = 1 << 20  # weights packed at once, so that temporaries stay in the cache
UNITS = {"fp4": 0.5, "fp8": 256.0}  # what the kernel's values must be multiplied by


class QuantizedPanels(NamedTuple):
    layout: Layout
    panels: Tensor  # [experts, panels, blocks, bytes]
    chunks: int  # in a block
    zero: int
    order: Tensor | None  # [experts, depth]

    @property
    def kernel_zero(self) -> int:
        """The zero point of the codes as the kernel multiplies them."""
        return self.zero + {"fp4": 12, "int8": -128 * SIGNED}.get(self.layout.code, 0)

    def blocks(self) -> np.ndarray:
        """[experts, panels, blocks], with the layout's fields."""
        return self.panels.numpy().view(self.layout.block(self.chunks))[..., 0]

    def columns(self, expert: int, chosen: np.ndarray, depth: int) -> Tensor:
        """In float32: [chosen, depth]."""
        layout, blocks = self.layout, self.blocks()[expert]
        panel, column = np.divmod(chosen, PANEL)
        chunks, count = blocks["chunks"], len(chosen)
        fields = {
            name: _tensor(source[name][panel, ..., column].reshape(count, -1))
            for source in (blocks, chunks)
            for name in source.dtype.names
            if name.endswith(("scales", "mins"))
        }
        fields["scales"] = fields["scales"] / UNITS.get(layout.code, 1)
        if layout.code == "fp8":
            codes = chunks["codes"][panel, :, :, :, column].reshape(count, -1)
        else:
            codes = _read_planes(layout, chunks, panel, column)
        size = self.chunks * CHUNK
        weight = Quantized(cast(Code, layout.code), _tensor(codes), size, zeros=self.zero, **fields)
        rows = weight.dequantize()[:, :depth]
        return rows.contiguous() if self.order is None else rows[:, self.order[expert].argsort()]


def pack_quantized(weight: Quantized, arena: Arena) -> QuantizedPanels | None:
    """None if the kernels have no such groups."""
    if (fitted := _fit(weight if weight.codes.ndim == 3 else weight[None])) is None:
        return None
    (layout, weight), (experts, columns, depth) = fitted, fitted[1].shape
    chunks, blocks = math.ceil(min(weight.block, depth) / CHUNK), weight.scales.shape[-1]
    shape = experts, math.ceil(columns / PANEL), blocks, layout.block(chunks).itemsize
    order = None if weight.order is None else weight.order.int().expand(experts, -1).contiguous()
    assert isinstance(weight.zeros, int)
    packed = QuantizedPanels(layout, arena.zeros(shape, torch.uint8), chunks, weight.zeros, order)
    step = math.ceil(SLICE / depth / PANEL)
    for expert, panels in enumerate(packed.blocks()):
        for start in range(0, len(panels), step):
            part = weight[expert, start * PANEL : (start + step) * PANEL]
            _write(layout, part, panels[start : start + step])
    return packed


def _fit(weight: Quantized) -> tuple[Layout, Quantized] | None:
    """The same values, with one zero point, and groups of one size that the kernels have."""
    depth, plain = weight.shape[-1], weight.subscales is None and weight.mins is None
    if isinstance(weight.zeros, Tensor):
        if not plain:
            return None
        weight = replace(weight, zeros=0, mins=weight.zeros.float() * weight.scales.float())
    elif plain and weight.block <= CHUNK and depth % weight.block == 0:  # keeps their stored type
        ones = torch.ones(*weight.shape[:-1], 1)
        weight = replace(weight, block=depth, scales=ones, subscales=weight.scales)
    counts = {each.shape[-1] for each in (weight.subscales, weight.submins) if each is not None}
    groups = {depth / count for count in counts} or {CHUNK}
    if groups not in ({CHUNK}, {CHUNK // 2}) or (weight.block < depth and weight.block % CHUNK):
        return None
    if weight.code == "fp8" and (weight.zeros or weight.mins is not None):
        return None
    stored = "" if weight.subscales is None else _array(weight.subscales).dtype.name
    optional = weight.mins is not None, weight.submins is not None
    return Layout(weight.code, int(groups.pop()), stored, *optional), weight


def _write(layout: Layout, weight: Quantized, blocks: np.ndarray) -> None:
    chunks = blocks["chunks"]  # [panels, blocks, chunks]
    panels, depth = len(blocks), chunks[0].size * CHUNK
    scales = weight.scales.float() * UNITS.get(layout.code, 1)
    for target, name, source in (
        (blocks, "scales", scales),
        (blocks, "mins", None if weight.mins is None else weight.mins.float()),
        (chunks, "subscales", weight.subscales),
        (chunks, "submins", weight.submins),
    ):
        if source is not None:
            field = target[name]
            field[:] = _by_panel(source, panels, field[0].size // PANEL).mT.reshape(field.shape)
    codes = _by_panel(weight.codes, panels, depth)
    if layout.code == "fp8":
        lines = codes.view(f"uint{8 * FP8_STEPS}").mT.copy().view(np.uint8)
        chunks["codes"] = lines.reshape(chunks["codes"].shape)
        return
    words = codes.view(np.uint32).reshape(panels, 2, LANES, -1)  # by half of the panel
    for low, width in layout.planes():
        field, mask = chunks[f"plane{low}"], (2**width - 1) * 0x01010101
        if width == 8:
            field[:] = words.transpose(0, 3, 1, 2).reshape(field.shape)
            continue
        fields = words if len(layout.planes()) == 1 else words >> low & mask
        halves, steps = fields[:, 0] | fields[:, 1] << width, 4 // width
        plane = halves[..., ::steps]
        for step in range(1, steps):
            plane = plane | halves[..., step::steps] << 2 * width * step
        field[:] = plane.mT.reshape(field.shape)


def _read_planes(
    layout: Layout, chunks: np.ndarray, panel: np.ndarray, column: np.ndarray
) -> np.ndarray:
    """[columns, depth]"""
    half, lane = np.divmod(column.astype(np.uint32), LANES)
    words = np.zeros((len(panel), chunks[0].size * CHUNK // 4), np.uint32)
    for low, width in layout.planes():
        stored = chunks[f"plane{low}"][panel, ..., lane].reshape(len(panel), -1)
        vectors = 2 * np.arange(words.shape[1], dtype=np.uint32) + half[:, None]
        place, field = np.divmod(vectors, 8 // width)
        fields = np.take_along_axis(stored, place, 1) >> field * width
        words |= (fields & (2**width - 1) * 0x01010101) << low
    return words.view(np.uint8)


def _by_panel(tensor: Tensor, panels: int, length: int) -> np.ndarray:
    """[panels, PANEL, length], filled up with zeros."""
    array = _array(tensor)
    if array.shape != (panels * PANEL, length):
        array = np.pad(array, [(0, panels * PANEL - len(array)), (0, length - array.shape[1])])
    return np.ascontiguousarray(array).reshape(panels, PANEL, length)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
