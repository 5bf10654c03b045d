"""Linear layers on quantized weights, and the kernels that prepare their rows."""

from typing import Any

from latentgate_models.ops.cpu.kernels.matmul import operands
from latentgate_models.ops.cpu.quantized import int16
from latentgate_models.ops.cpu.quantized.rows import round_row
from latentgate_models.ops.cpu.quantized.tile import TILE_ROWS, times_quantized_panel
from latentgate_models.ops.cpu.tile import PANEL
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
    rows, panel, target, ahead, offsets = operands(task, groups, panels, bias, out, TILE_ROWS)
    times_quantized_panel(layout, x[rows], panel, target, add, ahead, offsets)


def int16_linear(
    task: int,
    _: int,
    winograd: Any,
    x: Array,  # [rows, words]
    groups: Array,
    panels: Array,  # [experts, panels, blocks, words, PANEL]
    bias: Array,
    out: Array,
    add: int,
) -> None:
    rows, panel, target, ahead, offsets = operands(task, groups, panels, bias, out, int16.TILE_ROWS)
    int16.times_int16_panel(winograd, x[rows], panel, target, add, ahead, offsets)


def to_int16(row: int, _: int, x: Array, blocks: int, words: int, out: Array) -> None:
    int16.round_blocks(x[row], (blocks, words), out[row])


def pack_int16(task: int, thread: int, weight: Array, scratch: Array, panels: Array) -> None:
    """A task is one panel of [experts, columns, depth]. `scratch` has a row for each thread."""
    expert, index = divmod(task, panels.shape[1])
    columns = weight[expert, index * PANEL : (index + 1) * PANEL]
    for column in range(len(columns)):
        int16.pack_column(columns[column], panels[expert, index], column, scratch[thread])


def to_int8(row: int, _: int, group: Any, x: Array, zero: int, out: Array) -> None:
    round_row(group, x[row], zero, out[row])


def reorder(row: int, _: int, x: Array, groups: Array, order: Array, out: Array) -> None:
    """Puts a row in the order of its expert's depth."""
    group = 0
    while row >= groups[group, 2]:
        group += 1
    for place, source in enumerate(order[groups[group, 0]]):
        out[row, place] = x[row, source]
