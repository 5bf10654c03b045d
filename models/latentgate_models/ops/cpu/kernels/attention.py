"""Paged causal attention.

Keys and values are panels (see `kv_cache`), so both matmuls are those of a linear layer. Keys in
`INT_PAIRS` have one axis more, and Numba compiles only the branches for the cache that it is given.

A task is one KV head of one query tile: the tokens of a span between two multiples of Q_TILE, or
those of a few short spans with a common prefix, whose blocks are then read once for all.

Scores are in units of log 2. A query's state is its top score and the scale of its int16 weights,
then at LANES a vector that adds up to its total weight, and at PANEL its weighted values.
"""

from typing import Any

import numpy as np

from latentgate_models.ops.cpu.quantized.attention import add_values, round_weights, value_scale
from latentgate_models.ops.cpu.quantized.int16 import pack_column, round_blocks, times_int16_panel
from latentgate_models.ops.cpu.tile import PANEL, prefetch_line, times_panel
from latentgate_models.ops.cpu.vector import (
    INFINITY,
    LANES,
    LOG2_E,
    Array,
    exp,
    exp2,
    helper,
    if_less,
    load,
    peak,
    per_word,
    scale,
    splat,
    store,
    store_across,
    total,
    two_vectors,
)

Q_TILE = 16
SHARED_PREFIX_ROWS = 4  # tokens in a query tile of several spans; more would leave too few tasks
KV_TILE = 256  # keys in one step of the online softmax; tiles start at multiples of it
KV_TILE_BLOCKS = KV_TILE // PANEL
HEADROOM = 8  # by how much a score may pass the top before the state is rescaled
FLOOR = np.float32(-1e30)  # a top that no score has raised; unlike -inf, it can be subtracted


def store_kv(
    task: int,
    thread: int,
    k: Array,  # [rows, kv_heads, head_dim]
    v: Array,
    keys: Array,  # these three are `CacheViews`
    values: Array,
    value_scales: Array,
    positions: Array,  # [rows]
    q_tiles: Array,  # [query tiles + 1], where each starts among the rows
    offsets: Array,  # [rows + 1], where each one's block table starts in `block_tables`
    block_tables: Array,
    operands: Array,  # as in `attend`
) -> None:
    head, q_tile = divmod(task, len(q_tiles) - 1)
    for row in range(q_tiles[q_tile], q_tiles[q_tile + 1]):
        index, slot = divmod(positions[row], PANEL)
        block, factor = block_tables[offsets[row] + index], np.float32(1)
        if keys.ndim == 5:  # int16
            pack_column(k[row, head], keys[block, head], slot, operands[thread, 0])
            value_scales[block, head, slot] = unit = value_scale(v[row, head])
            factor /= unit
        else:
            key = operands[thread, 0, : keys.shape[2]]
            scale(k[row, head], 1, key)
            for i in range(len(key)):
                keys[block, head, i, slot] = key[i]
        line, second = divmod(slot, per_word(values))
        for i in range(0, values.shape[2] * PANEL, LANES):
            target = values[block, head, i // PANEL, line]
            store_across(target, i % PANEL, load(v[row, head], i, 0) * factor, second)


@helper
def _update_max(scores: Array, low: int, high: int, cap: float, state: Array) -> None:
    """Hides one query's scores outside [low, high), and raises its top if it must."""
    if cap:
        for i in range(0, len(scores), LANES):
            store(scores, i, cap - 2 * cap / (1 + exp(load(scores, i, 0) * (2 / cap))))  # tanh
    for i in range(0, min(low, len(scores)), LANES):
        store(scores[:low], i, -INFINITY)
    for i in range(high, len(scores), LANES):
        store(scores, i, -INFINITY)
    even = odd = splat(-INFINITY)
    for i in range(0, len(scores), PANEL):
        block = two_vectors(scores, i)
        x, y = load(block, 0, 0), load(block, LANES, 0)
        even, odd = if_less(even, x, x, even), if_less(odd, y, y, odd)
    top = peak(if_less(even, odd, odd, even))
    if top > state[0] + HEADROOM:
        if state[0] > FLOOR:
            scale(state[LANES:], peak(exp2(splat(state[0] - top))), state[LANES:])
        state[0] = top


@helper
def _softmax_weights(scores: Array, state: Array, weights: Array) -> None:
    """`weights` may start where `scores` does."""
    top, sums = state[0], load(state, LANES, 0)
    for i in range(0, len(scores), PANEL):
        source, target = two_vectors(scores, i), two_vectors(weights, i)
        first, second = exp2(load(source, 0, 0) - top), exp2(load(source, LANES, 0) - top)
        store(target, 0, first)
        store(target, LANES, second)
        sums = sums + (first + second)
    store(state, LANES, sums)


@helper
def _attend_kv_tile(
    start: int,
    positions: Array,  # of the tokens that read these blocks
    horizons: Array,  # the last position that each sees; the last token reads furthest
    keys: Array,  # of one KV head
    values: Array,
    value_scales: Array,
    block_table: Array,
    following: Array,  # the keys that the next KV tile is likely to start with
    window: int,
    chunked: int,
    cap: float,
    scratch: Array,  # the queries' rows
    operands: Array,
    winograd: Any,
) -> None:
    """Takes the KV tile from `start` into the queries' states."""
    length, split = min(KV_TILE, horizons[-1] + 1 - start), _split(values)
    count, group = -(-length // PANEL), len(scratch) // len(positions)
    scores, states = scratch[:, : count * PANEL], scratch[:, KV_TILE:split]
    # With few queries this is bound by memory, so each matmul fetches for a later one.
    for i in range(count):
        panel, target = keys[block_table[i]], scores[:, i * PANEL :]
        if keys.ndim == 4:  # int16
            ahead = (keys[block_table[i + 1]] if i + 1 < count else following).ctypes.data
            start_of_values = np.intp(values[block_table[i]].ctypes.data)
            for at in range(0, 4 * (values[0].size + 2 * PANEL), 64):  # with their scales
                prefetch_line(start_of_values + at)
            times_int16_panel(winograd, operands[:, split:], panel, target, False, ahead, None)
        else:
            ahead = keys[block_table[i + 1]] if i + 1 < count else values[block_table[0], 0]
            queries = operands[:, split : split + len(panel)]
            times_panel(queries, panel, target, False, ahead.ctypes.data, None, None)
    # Two passes, so that the processor can overlap one query's reductions with the next's.
    for token, position in enumerate(positions):
        high = max(horizons[token] + 1 - start, 0)
        low = position + 1 - start - (position % window + 1 if chunked else window)
        for query in range(token * group, (token + 1) * group):
            _update_max(scores[query], low, high, cap, states[query])
    if keys.ndim == 4:  # int16
        for query in range(len(scores)):
            _softmax_weights(scores[query], states[query], scores[query])
        for query in range(len(scores)):
            states[query, 1] = round_weights(
                scores[query], value_scales, block_table, operands[query]
            )
        for part in range(values.shape[1]):
            sums = states[:, (1 + part) * PANEL :]
            add_values(block_table[:count], states[:, 1:], operands, values[:, part], sums)
    else:
        for query in range(len(scores)):
            _softmax_weights(scores[query], states[query], operands[query])
        _add_values(length, operands, values, block_table, following, states)


@helper
def _add_values(
    length: int, operands: Array, values: Array, block_table: Array, following: Array, states: Array
) -> None:
    count = -(-length // PANEL)
    weights, lines = operands[:, : -(-length // per_word(values))], values.shape[2]
    for i in range(count):
        x = weights[:, i * lines : (i + 1) * lines]
        for panel in range(values.shape[1]):
            ahead = (
                values[block_table[i + 1], panel] if i + 1 < count else following[panel * lines :]
            )
            sums = states[:, (1 + panel) * PANEL :]
            times_panel(x, values[block_table[i], panel], sums, True, ahead.ctypes.data, None, None)


@helper
def _split(values: Array) -> int:
    """Where the query itself starts in its row of the scratch."""
    return int(KV_TILE + PANEL + values.shape[-3] * PANEL)


@helper
def _same_blocks(
    row: int, start: int, positions: Array, offsets: Array, block_tables: Array
) -> bool:
    """Whether a row reads the same blocks from `start` on as the row before."""
    ours, theirs = offsets[row] + start // PANEL, offsets[row - 1] + start // PANEL
    if ours == theirs:
        return True
    same = min(positions[row], positions[row - 1]) >= start + KV_TILE
    for i in range(KV_TILE_BLOCKS):
        same = same and block_tables[ours + i] == block_tables[theirs + i]
    return bool(same)


def attend(
    task: int,
    thread: int,
    q: Array,  # [rows, heads, head_dim]
    keys: Array,
    values: Array,
    value_scales: Array,
    positions: Array,
    q_tiles: Array,
    offsets: Array,
    block_tables: Array,
    horizons: Array,  # [rows]; in causal attention, `positions`
    factor: float,
    window: int,
    chunked: int,
    cap: float,
    sinks: Array,  # [heads], or empty
    out: Array,  # [rows, heads, head_dim]
    scratch: Array,  # [threads, queries, (KV_TILE scores, the state, the query)]
    operands: Array,  # the same memory, with the cache's type
    winograd: Any,
) -> None:
    kv_head, q_tile = divmod(task, len(q_tiles) - 1)
    first, last, group = q_tiles[q_tile], q_tiles[q_tile + 1], q.shape[1] // keys.shape[1]
    split, earliest, latest = _split(values), positions[first], 0
    states, queries = scratch[thread, :, KV_TILE:split], operands[thread, :, split:]
    for row in range(first, last):
        earliest, latest = min(earliest, positions[row]), max(latest, horizons[row])
        for i in range(group):
            query, head = (row - first) * group + i, kv_head * group + i
            if keys.ndim == 5:  # int16
                scaled = scratch[thread, (last - first) * group, : q.shape[2]]
                scale(q[row, head], factor * LOG2_E, scaled)
                round_blocks(scaled, keys.shape[2:4], queries[query])
            else:
                scale(q[row, head], factor * LOG2_E, queries[query, : keys.shape[2]])
            states[query, 0] = sinks[head] * LOG2_E if len(sinks) else FLOOR
            for at in range(LANES, states.shape[1], LANES):
                store(states[query], at, 0)
            states[query, LANES] = len(sinks) > 0

    for start in range(max(earliest - window + 1, 0) // KV_TILE * KV_TILE, latest + 1, KV_TILE):
        row = first
        for end in range(first + 1, last + 1):
            if end < last and _same_blocks(end, start, positions, offsets, block_tables):
                continue
            if horizons[end - 1] >= start:
                here = offsets[row] + start // PANEL
                after = (
                    here + KV_TILE_BLOCKS if start + KV_TILE <= positions[row] else offsets[last]
                )
                if end < last and positions[end] >= start:
                    after = offsets[end] + start // PANEL
                own = slice((row - first) * group, (end - first) * group)
                _attend_kv_tile(
                    start,
                    positions[row:end],
                    horizons[row:end],
                    keys[:, kv_head],
                    values[:, kv_head],
                    value_scales[:, kv_head],
                    block_tables[here:],
                    keys[block_tables[after], kv_head],
                    window,
                    chunked,
                    cap * LOG2_E,
                    scratch[thread, own],
                    operands[thread, own],
                    winograd,
                )
            row = end

    for row in range(first, last):
        for i in range(group):
            state = states[(row - first) * group + i]
            scale(state[PANEL:], 1 / total(load(state, LANES, 0)), out[row, kv_head * group + i])
