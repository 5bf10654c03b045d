"""Paged causal attention.

A page holds PANEL tokens. Its keys are stored transposed, as one panel [head_dim, PANEL], and its
values as panels [PANEL tokens, PANEL of head_dim], so both products are the matrix tile's.

A task is one KV head of one piece: up to PIECE consecutive tokens of a sequence.
"""

import numpy as np

from latentgate_models.ops.cpu.product import times_panel
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import (
    INFINITY,
    LANES,
    Array,
    exp,
    helper,
    largest,
    load,
    peak,
    scale,
    splat,
    store,
    total,
)

PIECE = 16
STRETCH = 256  # keys in one round of the running softmax; rounds start at multiples of it
FLOOR = -1e30  # a running maximum that no score has raised; unlike -inf, it can be subtracted


def remember(
    task: int,
    _: int,
    k: Array,  # [rows, kv_heads, head_dim]
    v: Array,
    keys: Array,  # [pages, kv_heads, head_dim, PANEL]
    values: Array,  # [pages, kv_heads, panels, PANEL, PANEL]
    pieces: Array,  # [pieces, (first row, tokens, first position, offset in `tables`)]
    tables: Array,
) -> None:
    head, piece = divmod(task, len(pieces))
    for token in range(pieces[piece, 1]):
        row = pieces[piece, 0] + token
        index, slot = divmod(pieces[piece, 2] + token, PANEL)
        page = tables[pieces[piece, 3] + index]
        for i in range(k.shape[2]):
            keys[page, head, i, slot] = k[row, head, i]
        for panel in range(values.shape[2]):
            scale(v[row, head, panel * PANEL :], 1, values[page, head, panel, slot])


@helper
def _raise_top(scores: Array, low: int, cap: float, state: Array, sums: Array) -> None:
    """Take in the scores from `low` on of one row. `state` is its (top score, total weight)."""
    if cap:
        for i in range(0, len(scores), LANES):
            store(scores, i, cap - 2 * cap / (1 + exp(load(scores, i, 0) * (2 / cap))))  # tanh
    for i in range(min(low, len(scores))):
        scores[i] = -INFINITY
    top = largest(scores)
    if top > state[0]:
        if state[1]:
            fade = peak(exp(splat(state[0] - top)))
            scale(sums, fade, sums)
            state[1] *= fade
        state[0] = top


@helper
def _weigh(scores: Array, high: int, state: Array) -> None:
    """Turn one row's scores into weights, which are zero from `high` on."""
    sums = splat(0)
    for i in range(0, len(scores), LANES):
        weights = exp(load(scores[:high], i, -INFINITY) - state[0])
        store(scores, i, weights)
        sums = sums + weights
    state[1] += total(sums)


@helper
def _place(row: int, group: int, kv_head: int) -> tuple[int, int]:
    """The token and the head of a task's row."""
    token = np.intp(np.uint32(row) // np.uint32(group))  # unsigned division is quicker
    return int(token), kv_head * group + row - int(token) * group


def attend(
    task: int,
    thread: int,
    q: Array,  # [rows, heads, head_dim]
    keys: Array,
    values: Array,
    pieces: Array,
    tables: Array,
    factor: float,
    window: int,
    cap: float,
    sinks: Array,  # [heads], or empty
    out: Array,  # [rows, heads, head_dim]
    scratch: Array,  # [threads, PIECE * group, STRETCH + 2 * padded head_dim + LANES]
) -> None:
    kv_head, piece = divmod(task, len(pieces))
    first, tokens, position = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
    table, group = tables[pieces[piece, 3] :], q.shape[1] // keys.shape[1]
    width, rows = values.shape[2] * PANEL, scratch[thread, : tokens * group]
    scores, sums = rows[:, :STRETCH], rows[:, STRETCH : STRETCH + width]
    queries = rows[:, STRETCH + width : STRETCH + width + q.shape[2]]
    states = rows[:, STRETCH + 2 * width :]

    for row in range(len(rows)):
        token, head = _place(row, group, kv_head)
        scale(q[first + token, head], factor, queries[row])
        states[row, 0], states[row, 1] = (sinks[head], 1.0) if len(sinks) else (FLOOR, 0.0)
        for i in range(0, width, LANES):
            store(sums[row], i, 0)

    end = position + tokens
    upcoming = tables[pieces[min(piece + 1, len(pieces) - 1), 3]]  # the next task's first page
    for start in range(max(position - window + 1, 0) // STRETCH * STRETCH, end, STRETCH):
        length = min(STRETCH, end - start)
        pages = table[start // PANEL : -(-(start + length) // PANEL)]
        # With few rows this is bound by memory, so each product fetches for a later one.
        for i, page in enumerate(pages):
            last = i + 1 == len(pages)
            following = values[pages[0], kv_head, 0] if last else keys[pages[i + 1], kv_head]
            times_panel(queries, keys[page, kv_head], scores[:, i * PANEL :], False, following)
        # Two passes, so that the processor can overlap one row's reductions with the next's.
        for token in range(tokens):
            high = position + token + 1 - start
            for row in range(token * group, (token + 1) * group):
                seen = scores[row, : max(high, 0)]
                _raise_top(seen, high - window, cap, states[row], sums[row])
        for token in range(tokens):
            high = max(position + token + 1 - start, 0)
            for row in range(token * group, (token + 1) * group):
                _weigh(scores[row, : len(pages) * PANEL], high, states[row])
        beyond = keys[
            table[(start + length) // PANEL] if start + length < end else upcoming, kv_head
        ]
        for i, page in enumerate(pages):
            weights, last = scores[:, i * PANEL : min((i + 1) * PANEL, length)], i + 1 == len(pages)
            for panel in range(values.shape[2]):
                following = (
                    beyond[panel * PANEL :] if last else values[pages[i + 1], kv_head, panel]
                )
                target = sums[:, panel * PANEL :]
                times_panel(weights, values[page, kv_head, panel], target, True, following)

    for row in range(len(rows)):
        token, head = _place(row, group, kv_head)
        scale(sums[row], 1 / states[row, 1], out[first + token, head])
