"""The kernels that an encoder needs beyond a decoder's and a DiT's."""

import numpy as np

from latentgate_models.ops.cpu.kernels import dit
from latentgate_models.ops.cpu.kernels.dit import GELU, TOKEN_TILE
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import (
    LANES,
    Array,
    exp,
    fma,
    helper,
    if_less,
    load,
    scale,
    store,
)

# Half of erfc(x / √2) is t (a₁ + t (a₂ + ...)) exp(-x² / 2), with t = 1 / (1 + P x), to within
# 1e-7: formula 7.1.26 of Abramowitz and Stegun.
P = np.float32(0.3275911 / 2**0.5)
A1, A2, A3, A4, A5 = (
    np.float32(a / 2) for a in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
)

_activate, _pack_kv, _attend = helper(dit.activate), helper(dit.pack_kv), helper(dit.attend)


def gelu(tile: int, _: int, x: Array, out: Array) -> None:
    """The exact GELU, for [rows, width]."""
    for row in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, len(x))):
        source, target = x[row], out[row]
        for i in range(0, len(source), LANES):
            value = load(source, i, 0)
            t = 1 / fma(if_less(value, 0, 0 - value, value), P, 1)
            series = t * fma(t, fma(t, fma(t, fma(t, A5, A4), A3), A2), A1)
            tail = series * exp(value * value * -0.5)
            store(target, i, value * if_less(value, 0, tail, 1 - tail))


def gelu_tanh(tile: int, thread: int, x: Array, out: Array) -> None:
    for row in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, len(x))):
        scale(x[row], 1, out[row])
    _activate(tile, thread, out, GELU, 0.044715 * GELU)


def attend(
    task: int,
    thread: int,
    q: Array,  # [1, rows, heads, head_dim]
    k: Array,
    v: Array,
    starts: Array,  # [inputs + 1], where each starts among the rows
    out: Array,
    keys: Array,  # a DiT's panels, with a thread in place of each image, and one head
    values: Array,
    scratch: Array,
) -> None:
    """One head of one input, whose tokens all see each other."""
    index, head = divmod(task, q.shape[2])
    rows, heads = slice(starts[index], starts[index + 1]), slice(head, head + 1)
    tokens = rows.stop - rows.start
    own_keys = keys[thread : thread + 1, :, : -(-tokens // PANEL)]
    own_values = values[thread : thread + 1, :, :, :tokens]
    _pack_kv(0, thread, k[:, rows, heads], v[:, rows, heads], 0, own_keys, own_values)
    for tile in range(-(-tokens // TOKEN_TILE)):
        _attend(tile, thread, q[:, rows, heads], own_keys, own_values, out[:, rows, heads], scratch)
