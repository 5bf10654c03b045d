"""Linear layers on plain weights, and the kernel that prepares their rows."""

import numpy as np

from latentgate_models.ops.cpu.tile import AHEAD, PANEL, TILE_ROWS, times_panel
from latentgate_models.ops.cpu.vector import Array, scale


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
    """A task is one group of rows times one panel of its expert."""
    group, index = divmod(task, panels.shape[1])
    expert, rows = groups[group, 0], slice(groups[group, 1], groups[group, 2])
    panel, lone = panels[expert, index], rows.stop - rows.start <= TILE_ROWS
    # A lone tile needs to look only a little ahead. Prefetching past the weights does no harm.
    ahead = np.intp(panel.ctypes.data) + (AHEAD if lone else panel.size * panel.itemsize)
    times_panel(x[rows], panel, out[rows, index * PANEL :], add, ahead, bias[expert, index], None)


def narrow(row: int, _: int, x: Array, out: Array) -> None:
    """Rounds to the type of `out`, and fills it up with zeros."""
    scale(x[row], 1, out[row])
