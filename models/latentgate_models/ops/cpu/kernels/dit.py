"""The kernels that a DiT needs beyond a decoder's."""

import numpy as np

from latentgate_models.ops.cpu import vector
from latentgate_models.ops.cpu.quantized.rows import ORIGIN
from latentgate_models.ops.cpu.tile import PANEL, times_panel
from latentgate_models.ops.cpu.vector import LANES, Array, fma, load, scale, splat, store, total

TOKEN_TILE = 16  # tokens of one task
GELU = 2 * (2 / np.pi) ** 0.5  # in its tanh form


def modulate(
    task: int, _: int, x: Array, shift: Array, gain: Array, eps: float, out: Array
) -> None:
    """adaLN: out = layer_norm(x) (1 + gain) + shift, for [images, tokens, width]."""
    image, tile = divmod(task, -(-x.shape[1] // TOKEN_TILE))
    width, shifts, gains = x.shape[2], shift[image], gain[image]
    for token in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, x.shape[1])):
        source, target, sums, squares = x[image, token], out[image, token], splat(0), splat(0)
        for i in range(0, width, LANES):
            sums = sums + load(source, i, 0)
        mean = total(sums) / np.float32(width)
        for i in range(0, width, LANES):
            centred = load(source, i, mean) - mean
            squares = fma(centred, centred, squares)
        factor = 1 / np.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            normed = (load(source, i, 0) - mean) * factor
            store(target, i, fma(normed, load(gains, i, 0) + 1, load(shifts, i, 0)))


def add_gated(task: int, _: int, change: Array, gate: Array, x: Array) -> None:
    """x += gate change, for [images, tokens, width]."""
    image, tile = divmod(task, -(-x.shape[1] // TOKEN_TILE))
    gates = gate[image]
    for token in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, x.shape[1])):
        source, target = change[image, token], x[image, token]
        for i in range(0, len(target), LANES):
            store(target, i, fma(load(source, i, 0), load(gates, i, 0), load(target, i, 0)))


def activate(tile: int, _: int, x: Array, linear: float, cubic: float) -> None:
    """x = x sigmoid(linear x + cubic x³), for [rows, width]. SiLU and GELU have this form."""
    for row in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, len(x))):
        values = x[row]
        for i in range(0, len(values), LANES):
            value = load(values, i, 0)
            store(values, i, value / (1 + vector.exp(value * fma(value * value, -cubic, -linear))))


def multiply(tile: int, _: int, x: Array, factor: float) -> None:
    """x *= factor, for [rows, width]."""
    for row in range(tile * TOKEN_TILE, min((tile + 1) * TOKEN_TILE, len(x))):
        scale(x[row], factor, x[row])


def split(row: int, _: int, x: Array, group: int, high: Array, low: Array) -> None:
    """x = high + low, where each group of `high` is int8 codes times its largest size over 127."""
    for start in range(0, x.shape[1], group):
        values, top = x[row, start : start + group], splat(1e-30)
        for i in range(0, len(values), LANES):
            value = load(values, i, 0)
            size = vector.if_less(value, 0, 0 - value, value)
            top = vector.if_less(top, size, size, top)
        unit = vector.peak(top) / 127
        for i in range(0, len(values), LANES):
            rounded = (fma(load(values, i, 0), 1 / unit, ORIGIN) - ORIGIN) * unit
            store(high[row], start + i, rounded)
            store(low[row], start + i, load(values, i, 0) - rounded)


def pack_kv(task: int, _: int, k: Array, v: Array, first: int, keys: Array, values: Array) -> None:
    """Copies one head of one image into panels, as the tokens from `first` on.

    k, v: [images, tokens, heads, head_dim]
    keys: [images, heads, panels of tokens, head_dim, PANEL]
    values: [images, heads, panels of head_dim, tokens, PANEL]
    """
    image, head = divmod(task, k.shape[2])
    for token in range(k.shape[1]):
        key, value, at = k[image, token, head], v[image, token, head], first + token
        panel = keys[image, head, at // PANEL]
        for i in range(len(key)):
            panel[i, at % PANEL] = key[i]
        for part in range(values.shape[2]):
            columns = value[part * PANEL : (part + 1) * PANEL]
            scale(columns, 1, values[image, head, part, at])


def attend(
    task: int, thread: int, q: Array, keys: Array, values: Array, out: Array, scratch: Array
) -> None:
    """A tile of one head's queries over all its keys.

    A query's row of `scratch` holds its scores, then its weighted values, and last their total.
    """
    tiles, tokens, head_dim = -(-q.shape[1] // TOKEN_TILE), values.shape[3], q.shape[3]
    pair, tile = divmod(task, tiles)
    image, head = divmod(pair, q.shape[2])
    queries = q[image, tile * TOKEN_TILE : (tile + 1) * TOKEN_TILE, head]
    scores, end = scratch[thread, : len(queries)], keys.shape[2] * PANEL
    for part in range(keys.shape[2]):
        panel = keys[image, head, part]
        times_panel(queries, panel, scores[:, part * PANEL :], False, panel.ctypes.data, None, None)
    for row in range(len(queries)):
        weights = scores[row, :tokens]
        scores[row, -1] = vector.exponentiate(
            weights, vector.largest(weights), head_dim**-0.5, weights
        )
    for part in range(values.shape[2]):
        panel = values[image, head, part]
        times_panel(
            scores[:, :tokens],
            panel,
            scores[:, end + part * PANEL :],
            False,
            panel.ctypes.data,
            None,
            None,
        )
    for row in range(len(queries)):
        scale(scores[row, end:], 1 / scores[row, -1], out[image, tile * TOKEN_TILE + row, head])
