"""Matrix products of any number of rows, from tiles."""

import numpy as np
from numba import njit

from latentgate_models.ops.cpu.tile import PANEL, TILE_ROWS, tile
from latentgate_models.ops.cpu.vector import LANES, Array, fma, load, store

BLOCK_ROWS = 128  # of one task: they stay in the L2 cache while panels stream past


@njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def times_panel(x: Array, panel: Array, out: Array, add: bool, following: Array) -> None:
    """out[:, :PANEL] (+)= x @ panel. The tiles share the work of fetching the `following` panel."""
    rows, depth = x.shape
    tiles = -(-rows // TILE_ROWS)
    pace = -(-PANEL * panel.itemsize // tiles)
    ahead, start = np.intp(following.ctypes.data), 0
    for left in range(tiles, 0, -1):
        end = start + (rows - start) // left
        tile(x[start:end], panel, out[start:end], add, ahead, pace)
        ahead, start = ahead + pace * depth, end


def linear(
    task: int,
    thread: int,
    x: Array,  # [rows, depth]
    groups: Array,  # [groups, (expert, first row, end row)]
    panels: Array,  # [experts, panels, depth, PANEL]
    affine: Array,  # [experts, (scale, bias), columns]
    out: Array,  # [rows, columns]
    add: int,
    scratch: Array,  # [threads, BLOCK_ROWS, PANEL]
) -> None:
    """A task is one group of rows times one panel of its expert."""
    group, index = divmod(task, panels.shape[1])
    expert, first, end = groups[group, 0], groups[group, 1], groups[group, 2]
    scales, biases, sums = affine[expert, 0], affine[expert, 1], scratch[thread]
    # Prefetching past the last panel does no harm. A lone tile needs to look only a little ahead.
    panel = panels[expert, index]
    following = panels[expert, index + 1, 0] if end - first > TILE_ROWS else panel[64]
    for start in range(first, end, BLOCK_ROWS):
        block = x[start : min(start + BLOCK_ROWS, end)]
        times_panel(block, panel, sums, False, following)
        for lane in range(0, PANEL, LANES):
            column = index * PANEL + lane
            scale, bias = load(scales, column, 0), load(biases, column, 0)
            for row in range(len(block)):
                target = out[start + row]
                result = fma(load(sums[row], lane, 0), scale, bias)
                store(target, column, result + load(target, column, 0) if add else result)
