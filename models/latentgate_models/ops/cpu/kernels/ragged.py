"""A DiT's kernels for sequences of unequal length, laid end to end. A task is one token."""

import numpy as np

from latentgate_models.ops.cpu.vector import (
    LANES,
    Array,
    fma,
    helper,
    load,
    scale,
    splat,
    store,
    total,
)

PLAIN, RMS_NORM, LAYER_NORM = range(3)


@helper
def _inverse_deviation(values: Array, mean: np.float32, eps: float) -> np.float32:
    squares = splat(0)
    for i in range(0, len(values), LANES):
        centred = load(values, i, mean) - mean
        squares = fma(centred, centred, squares)
    return np.float32(1 / np.sqrt(total(squares) / len(values) + eps))


def modulate(
    row: int,
    _: int,
    x: Array,
    norm: int,
    eps: float,
    owners: Array,  # [rows], each one's row of `gain` and `shift`
    gain: Array,
    shift: Array,  # or no rows, and `out` is added to
    out: Array,
) -> None:
    """out = norm(x) gain + shift"""
    source, target, gains = x[row], out[row], gain[owners[row]]
    shifts = shift[owners[row]] if len(shift) else target
    mean, factor = np.float32(0), np.float32(1)
    if norm == LAYER_NORM:
        sums = splat(0)
        for i in range(0, len(source), LANES):
            sums = sums + load(source, i, 0)
        mean = total(sums) / np.float32(len(source))
    if norm != PLAIN:
        factor = _inverse_deviation(source, mean, eps)
    for i in range(0, len(source), LANES):
        normed = (load(source, i, 0) - mean) * factor
        store(target, i, fma(normed, load(gains, i, 0), load(shifts, i, 0)))


def place_qkv(
    row: int,
    _: int,
    q: Array,  # [rows, heads, head_dim]
    k: Array,
    v: Array,
    weights: Array,  # [2, head_dim], of the RMS norms of q and k
    eps: float,
    rope: Array,  # [rows, head_dim]: cos and sin in turn
    places: Array,
    out: Array,  # [all rows, 3, heads, head_dim]
) -> None:
    """Normalises q and k, rotates their pairs of neighbours, and copies v beside them."""
    place, angles = places[row], rope[row]
    for head in range(q.shape[1]):
        for part in range(2):
            source = k[row, head] if part else q[row, head]
            target, weight = out[place, part, head], weights[part]
            factor = _inverse_deviation(source, np.float32(0), eps)
            for pair in range(len(source) // 2):
                i = np.uint64(2 * pair)
                j = i + np.uint64(1)
                first, second = source[i] * weight[i] * factor, source[j] * weight[j] * factor
                target[i] = first * angles[i] - second * angles[j]
                target[j] = second * angles[i] + first * angles[j]
        scale(v[row, head], 1, out[place, 2, head])


def multiply(row: int, _: int, factors: Array, x: Array) -> None:
    source, target = factors[row], x[row]
    for i in range(0, len(target), LANES):
        store(target, i, load(source, i, 0) * load(target, i, 0))
