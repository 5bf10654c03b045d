"""Linear layers, and the kernels that prepare their rows.

Where a CPU has adders beside its multipliers, Winograd's inner product puts them to work. Of every
four steps of depth, the first two take one multiplication:

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁

The last two terms, summed over depth, are a row's and a column's correction, and are found once.
Rows and columns are first balanced: scaled to one size, so that their sum rounds neither away.
"""

import numpy as np

from latentgate_models.ops.cpu.tile import PANEL, TILE_ROWS, times_panel
from latentgate_models.ops.cpu.vector import (
    LANES,
    Array,
    fma,
    if_bit,
    load,
    scale,
    splat,
    total,
)

TINY = 1e-18  # a size whose square is still a normal float32


def linear(
    task: int,
    _: int,
    x: Array,  # [rows, depth]
    terms: Array | None,  # [rows, (correction, scale)] if they are balanced
    groups: Array,  # [groups, (expert, first row, end row)]
    panels: Array,  # [experts, panels, depth, PANEL]
    affine: Array,  # [experts, panels, (scale, bias, correction), PANEL]
    out: Array,  # [rows, columns]
    add: int,
) -> None:
    """A task is one group of rows times one panel of its expert."""
    group, index = divmod(task, panels.shape[1])
    expert, rows = groups[group, 0], slice(groups[group, 1], groups[group, 2])
    panel, lone = panels[expert, index], rows.stop - rows.start <= TILE_ROWS
    # A lone tile needs to look only a little ahead. Prefetching past the weights does no harm.
    ahead = np.intp(panel.ctypes.data) + (8192 if lone else panel.size * panel.itemsize)
    target = out[rows, index * PANEL :]
    if terms is None:
        times_panel(x[rows], panel, target, add, ahead, affine[expert, index], None)
    else:
        times_panel(x[rows], panel, target, add, ahead, affine[expert, index], terms[rows])


def narrow(row: int, _: int, x: Array, out: Array) -> None:
    """Rounds to bfloat16."""
    scale(x[row], 1, out[row])


def balance(row: int, _: int, x: Array, out: Array, terms: Array) -> None:
    source, squares, products = x[row], splat(0), splat(0)
    for i in range(0, len(source), LANES):
        value = load(source, i, 0)
        squares, products = fma(value, value, squares), fma(value, load(source, i + 1, 0), products)
    size = np.float32(np.sqrt(total(squares) / np.float32(len(source))) + TINY)
    size = np.int32(size.view(np.int32) & 0x7F800000).view(np.float32)  # a power of two
    factor = np.float32(1) / size
    scale(source, factor, out[row])
    correction = total(if_bit(0x1111, products, 0))  # of every fourth number and its neighbour
    terms[row, 0], terms[row, 1] = correction * factor * factor, size
