"""Matrix products of any number of rows, from tiles."""

import numpy as np
from numba import njit

from latentgate_models.ops.cpu.tile import PANEL, TILE_ROWS, tile
from latentgate_models.ops.cpu.vector import LANES, Array, fma, helper, load, store


@helper
def _tiling(rows: int, panel: Array) -> tuple[int, int]:
    """How many tiles the rows need, and the pace at which each fetches its share of a panel."""
    tiles = -(-rows // TILE_ROWS)
    return tiles, -(-PANEL * panel.itemsize // max(tiles, 1))


@njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def times_panel(x: Array, panel: Array, out: Array, add: bool, following: Array) -> None:
    """out[:, :PANEL] (+)= x @ panel, while the `following` panel is fetched."""
    tiles, pace = _tiling(len(x), panel)
    ahead, start = np.intp(following.ctypes.data), 0
    for left in range(tiles, 0, -1):
        end = start + (len(x) - start) // left
        tile(x[start:end], panel, out[start:end], add, ahead, pace)
        ahead, start = ahead + pace * x.shape[1], end


def linear(
    task: int,
    thread: int,
    x: Array,  # [rows, depth]
    groups: Array,  # [groups, (expert, first row, end row)]
    panels: Array,  # [experts, panels, depth, PANEL]
    affine: Array,  # [experts, (scale, bias), columns]
    out: Array,  # [rows, columns]
    add: int,
    scratch: Array,  # [threads, TILE_ROWS, PANEL]
) -> None:
    """A task is one group of rows times one panel of its expert."""
    group, index = divmod(task, panels.shape[1])
    expert, start, last = groups[group, 0], np.intp(groups[group, 1]), groups[group, 2]
    scales, biases, sums = affine[expert, 0], affine[expert, 1], scratch[thread]
    panel = panels[expert, index]
    tiles, pace = _tiling(last - start, panel)
    # A lone tile needs to look only a little ahead. Prefetching past the weights does no harm.
    ahead = np.intp(panel.ctypes.data) + (panel.size * panel.itemsize if tiles > 1 else 4096)
    for left in range(tiles, 0, -1):
        end = start + (last - start) // left
        tile(x[start:end], panel, sums, False, ahead, pace)
        # Written a tile at a time, the results reach memory while the next tile computes.
        for lane in range(0, PANEL, LANES):
            column = index * PANEL + lane
            scale, bias = load(scales, column, 0), load(biases, column, 0)
            for row in range(start, end):
                result = fma(load(sums[row - start], lane, 0), scale, bias)
                store(out[row], column, result + load(out[row], column, 0) if add else result)
        ahead, start = ahead + pace * x.shape[1], end
