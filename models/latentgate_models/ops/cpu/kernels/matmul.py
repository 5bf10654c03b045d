"""Linear layers on plain weights, and the kernel that prepares their rows."""

import numpy as np

from latentgate_models.ops.cpu.tile import AHEAD, PANEL, TILE_ROWS, times_panel
from latentgate_models.ops.cpu.vector import Array, helper, scale


@helper
def operands(
    task: int, groups: Array, panels: Array, bias: Array, out: Array, tile_rows: int
) -> tuple[slice, Array, Array, np.intp, Array]:
    """A task is one group of rows times one panel of its expert.

    Gives the rows, the panel, its part of `out`, the address to prefetch from, and its bias.
    """
    group, index = divmod(task, panels.shape[1])
    expert, rows = groups[group, 0], slice(groups[group, 1], groups[group, 2])
    panel, lone = panels[expert, index], rows.stop - rows.start <= tile_rows
    # A lone tile needs to look only a little ahead. Prefetching past the weights does no harm.
    ahead = np.intp(panel.ctypes.data) + (AHEAD if lone else panel.size * panel.itemsize)
    return rows, panel, out[rows, index * PANEL :], ahead, bias[expert, index]


def linear(
    task: int,
    _: int,
    x: Array,  # [rows, depth]
    groups: Array,  # [groups, (expert, first row, end row)]
    panels: Array,  # [experts, panels, depth, PANEL]
    bias: Array,  # [experts, panels, PANEL]
    out: Array,  # [rows, columns]
    add: int,
) -> None:
    rows, panel, target, ahead, offsets = operands(task, groups, panels, bias, out, TILE_ROWS)
    times_panel(x[rows], panel, target, add, ahead, offsets, None)


def narrow(row: int, _: int, x: Array, out: Array) -> None:
    """Rounds to the type of `out`, and fills it up with zeros."""
    scale(x[row], 1, out[row])
