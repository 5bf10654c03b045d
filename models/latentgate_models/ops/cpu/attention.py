"""Paged causal attention.

A page holds PANEL tokens. Its keys are stored transposed, as one panel [head_dim, PANEL], and its
values as panels [PANEL tokens, PANEL of head_dim], so both products are the matrix tile's. In a
cache of `PAIRS`, each line of a panel stands for two.

A task is one KV head of one piece: the tokens of a span between two multiples of PIECE.

Scores are in units of log 2. A row's state is a vector of its top score so far, a vector that
adds up to its total weight, and then its weighted values.
"""

import numpy as np

from latentgate_models.ops.cpu.tile import PANEL, times_panel
from latentgate_models.ops.cpu.vector import (
    INFINITY,
    LANES,
    LOG2_E,
    Array,
    exp,
    exp2,
    helper,
    if_less,
    largest,
    load,
    per_word,
    scale,
    splat,
    store,
    store_across,
    total,
)

PIECE = 16
STRETCH = 256  # keys in one round of the running softmax; rounds start at multiples of it
FLOOR = -1e30  # a running maximum that no score has raised; unlike -inf, it can be subtracted


def remember(
    task: int,
    thread: int,
    k: Array,  # [rows, kv_heads, head_dim]
    v: Array,
    keys: Array,  # [pages, kv_heads, head_dim, PANEL]
    values: Array,  # [pages, kv_heads, panels, PANEL, PANEL]
    pieces: Array,  # [pieces, (first row, tokens, first position, offset in `tables`)]
    tables: Array,
    operands: Array,  # as in `attend`
) -> None:
    head, piece = divmod(task, len(pieces))
    index, first = divmod(pieces[piece, 2], PANEL)
    page, key = tables[pieces[piece, 3] + index], operands[thread, 0, : keys.shape[2]]
    for token in range(pieces[piece, 1]):
        row, slot = pieces[piece, 0] + token, first + token
        scale(k[row, head], 1, key)
        for i in range(len(key)):
            keys[page, head, i, slot] = key[i]
        line, second = divmod(slot, per_word(values))
        for i in range(0, values.shape[2] * PANEL, LANES):
            target = values[page, head, i // PANEL, line]
            store_across(target, i % PANEL, load(v[row, head], i, 0), second)


@helper
def _raise_top(scores: Array, low: int, high: int, cap: float, state: Array) -> None:
    """Hides one row's scores outside [low, high), and fades its state to the new top."""
    if cap:
        for i in range(0, len(scores), LANES):
            store(scores, i, cap - 2 * cap / (1 + exp(load(scores, i, 0) * (2 / cap))))  # tanh
    for i in range(0, min(low, len(scores)), LANES):
        store(scores[:low], i, -INFINITY)
    for i in range(max(high, 0), len(scores), LANES):
        store(scores, i, -INFINITY)
    old, top = load(state, 0, 0), splat(largest(scores))
    top = if_less(old, top, top, old)
    fade = exp2(old - top)
    store(state, 0, top)
    for i in range(LANES, len(state), LANES):
        store(state, i, load(state, i, 0) * fade)


@helper
def _weigh(scores: Array, state: Array, weights: Array) -> None:
    """`weights` may start where `scores` does."""
    top, sums = load(state, 0, 0), load(state, LANES, 0)
    for i in range(0, len(scores), PANEL):
        first, second = exp2(load(scores, i, 0) - top), exp2(load(scores, i + LANES, 0) - top)
        store(weights, i, first)
        store(weights, i + LANES, second)
        sums = sums + (first + second)
    store(state, LANES, sums)


@helper
def _address(array: Array) -> int:
    return int(np.intp(array.ctypes.data))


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
    scratch: Array,  # [threads, rows, (STRETCH scores, the state, the query)]
    operands: Array,  # the same memory, with the cache's type
) -> None:
    kv_head, piece = divmod(task, len(pieces))
    first, tokens, position = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
    table, group = tables[pieces[piece, 3] :], q.shape[1] // keys.shape[1]
    rows, lines = tokens * group, PANEL // per_word(values)
    split = STRETCH + PANEL + values.shape[2] * PANEL
    scores, weights = scratch[thread, :rows, :STRETCH], operands[thread, :rows, :STRETCH]
    states, queries = scratch[thread, :rows, STRETCH:split], operands[thread, :rows, split:]
    queries, sums = queries[:, : keys.shape[2]], states[:, PANEL:]

    for row in range(rows):
        token, head = _place(row, group, kv_head)
        scale(q[first + token, head], factor * LOG2_E, queries[row])
        store(states[row], 0, sinks[head] * LOG2_E if len(sinks) else FLOOR)
        for i in range(LANES, states.shape[1], LANES):
            store(states[row], i, 0)
        states[row, LANES] = len(sinks) > 0

    end = position + tokens
    upcoming = tables[pieces[min(piece + 1, len(pieces) - 1), 3]]  # the next task's first page
    for start in range(max(position - window + 1, 0) // STRETCH * STRETCH, end, STRETCH):
        length = min(STRETCH, end - start)
        pages = table[start // PANEL : -(-(start + length) // PANEL)]
        # With few rows this is bound by memory, so each product fetches for a later one.
        for i, page in enumerate(pages):
            last = i + 1 == len(pages)
            ahead = _address(values[pages[0], kv_head, 0] if last else keys[pages[i + 1], kv_head])
            target = scores[:, i * PANEL :]
            times_panel(queries, keys[page, kv_head], target, False, ahead, None, None)
        # Two passes, so that the processor can overlap one row's reductions with the next's.
        seen = scores[:, : len(pages) * PANEL]
        for token in range(tokens):
            high = position + token + 1 - start
            for row in range(token * group, (token + 1) * group):
                _raise_top(seen[row], high - window, high, cap * LOG2_E, states[row])
        for row in range(rows):
            _weigh(seen[row], states[row], weights[row])
        beyond = keys[
            table[(start + length) // PANEL] if start + length < end else upcoming, kv_head
        ]
        used = weights[:, : -(-length // per_word(values))]
        for i, page in enumerate(pages):
            x, last = used[:, i * lines : (i + 1) * lines], i + 1 == len(pages)
            for panel in range(values.shape[2]):
                ahead = _address(
                    beyond[panel * lines :] if last else values[pages[i + 1], kv_head, panel]
                )
                target = sums[:, panel * PANEL :]
                times_panel(x, values[page, kv_head, panel], target, True, ahead, None, None)

    for row in range(rows):
        token, head = _place(row, group, kv_head)
        scale(sums[row], 1 / total(load(states[row], LANES, 0)), out[first + token, head])
