"""Linear layers on quantized weights, and the kernels that prepare their rows."""

from typing import Any

import numpy as np

from latentgate_models.ops.cpu.quantized.rows import round_row
from latentgate_models.ops.cpu.quantized.tile import TILE_ROWS, times_quantized_panel
from latentgate_models.ops.cpu.tile import AHEAD, PANEL
from latentgate_models.ops.cpu.vector import Array


def linear(
    task: int,
    _: int,
    layout: Any,
    x: Array,  # [rows, words]
    groups: Array,
    panels: Array,  # [experts, panels, blocks, bytes]
    bias: Array,
    out: Array,
    add: int,
) -> None:
    """As `matmul.linear`."""
    group, index = divmod(task, panels.shape[1])
    expert, rows = groups[group, 0], slice(groups[group, 1], groups[group, 2])
    panel, lone = panels[expert, index], rows.stop - rows.start <= TILE_ROWS
    ahead = np.intp(panel.ctypes.data) + (AHEAD if lone else panel.size)
    target = out[rows, index * PANEL :]
    times_quantized_panel(layout, x[rows], panel, target, add, ahead, bias[expert, index])


def to_int8(row: int, _: int, group: Any, x: Array, zero: int, out: Array) -> None:
    round_row(group, x[row], zero, out[row])


def reorder(row: int, _: int, x: Array, groups: Array, order: Array, out: Array) -> None:
    """Puts a row in the order of its expert's depth."""
    group = 0
    while row >= groups[group, 2]:
        group += 1
    for place, source in enumerate(order[groups[group, 0]]):
        out[row, place] = x[row, source]
