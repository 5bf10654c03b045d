"""Kernels whose task is one row."""

import numpy as np

from latentgate_models.ops.cpu.vector import (
    LANES,
    Array,
    exp,
    fma,
    helper,
    load,
    scale,
    splat,
    store,
    total,
)


def norm(row: int, _: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    source, target, squares = x[row], out[row], splat(0)
    for i in range(0, len(source), LANES):
        value = load(source, i, 0)
        squares = fma(value, value, squares)
    factor = 1 / np.sqrt(total(squares) / len(source) + eps)
    for i in range(0, len(source), LANES):
        store(target, i, load(source, i, 0) * factor * load(weight, i, 0))


_norm = helper(norm)


def head_norm(row: int, thread: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    for head in range(x.shape[1]):
        _norm(head, thread, x[row], weight, eps, out[row])


def swiglu(row: int, _: int, gate_up: Array, out: Array) -> None:
    source, target = gate_up[row], out[row]
    for i in range(0, len(target), LANES):
        gate, up = load(source, i, 0), load(source, len(target) + i, 0)
        store(target, i, gate / (1 + exp(0 - gate)) * up)


def take(row: int, _: int, x: Array, rows: Array, out: Array) -> None:
    scale(x[rows[row]], 1, out[row])


def rotary(row: int, _: int, x: Array, rope_table: Array, positions: Array) -> None:
    half = rope_table.shape[2]
    for head in range(x.shape[1]):
        firsts, seconds = x[row, head, :half], x[row, head, half:]
        for i in range(0, half, LANES):
            cos, sin = (
                load(rope_table[positions[row], 0], i, 0),
                load(rope_table[positions[row], 1], i, 0),
            )
            first, second = load(firsts, i, 0), load(seconds, i, 0)
            store(firsts, i, first * cos - second * sin)
            store(seconds, i, second * cos + first * sin)
