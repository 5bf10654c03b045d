"""Recurrent layers. They go token by token, so the bits are the same wherever a span is cut.

The scan keeps one strip of a head's state in the L1 cache for a run of tokens. Each token is one
pass over the strip, which updates it, reads it with the query, and reads it with the next key.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.vector import (
    I32,
    I64,
    LANES,
    Array,
    Vector,
    call,
    exp,
    fma,
    helper,
    load,
    scale,
    splat,
    store,
    total,
    two_vectors,
)
from latentgate_models.ops.recurrent import L2_EPS

CHANNELS = 1024  # in one task of a convolution
RUN = 32  # tokens whose queries and keys are prepared at once
STRIP = 2 * LANES  # columns of a state in one pass: their sums fit in 16 registers
QUERY, KEY, DECAY, DECAYED_KEY = range(4)  # a token's rows in the scratch


@helper
def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


def causal_conv(
    task: int,
    _: int,
    x: Array,
    weight: Array,
    bias: Array,
    silu: int,
    states: Array,
    spans: Array,
    saves: Array,
    out: Array,
) -> None:
    part, span = divmod(task, len(spans))
    own, kept = slice(part * CHANNELS, (part + 1) * CHANNELS), len(weight) - 1
    first, source = spans[span, 0], spans[span, 1]
    earliest = first - kept if source >= 0 else first  # inputs before this row are zeros
    for row in range(first, saves[spans[span, 3] - 1, 0]):
        result = out[row, own]
        scale(bias[own], 1, result)
        for at in range(max(row - kept, earliest), row + 1):
            line = x[at, own] if at >= first else states[source, at - first + kept, own]
            tap = weight[at - row + kept, own]
            for i in range(0, len(result), LANES):
                store(result, i, fma(load(line, i, 0), load(tap, i, 0), load(result, i, 0)))
        if silu:
            for i in range(0, len(result), LANES):
                value = load(result, i, 0)
                store(result, i, value * _sigmoid(value))
    for save in range(spans[span, 2], spans[span, 3]):
        end, slot = saves[save, 0], saves[save, 1]
        for at in range(end - kept, end):
            target = states[slot, at - end + kept, own]
            if at < earliest:
                _clear(target)
            else:
                scale(
                    x[at, own] if at >= first else states[source, at - first + kept, own], 1, target
                )


def scan_gates(
    row: int,
    _: int,
    dt: Array,
    rate: Array,
    bias: Array,
    low: float,
    high: float,
    beta: Array,  # or empty
    log_decay: Array,
    gain: Array,
) -> None:
    for head in range(len(rate)):
        x = dt[row, head] + bias[head]
        step = min(max(max(x, 0) + np.log1p(np.exp(-abs(x))), low), high)
        log_decay[row, head] = rate[head] * step
        gain[row, head] = 1 / (1 + np.exp(-beta[row, head])) if len(beta) else step


def gated_norm(
    row: int,
    _: int,
    x: Array,
    gate: Array,
    weight: Array,
    eps: float,
    silu: int,
    gate_first: int,
    out: Array,
) -> None:
    for head in range(x.shape[1]):
        source, gates, target = x[row, head], gate[row, head], out[row, head]
        for i in range(0, len(source), LANES):
            z = load(gates, i, 0)
            store(target, i, load(source, i, 0) * (z * _sigmoid(z) if silu else _sigmoid(z)))
        factor = 1 / np.sqrt(_squares(target if gate_first else source) / len(source) + eps)
        for i in range(0, len(source), LANES):
            store(target, i, load(target, i, 0) * factor * load(weight[head], i, 0))


def scan(
    task: int,
    thread: int,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    gain: Array,
    delta: int,
    skip: Array,  # or empty
    states: Array,  # [slots, heads, strips, key_dim, STRIP]
    spans: Array,
    saves: Array,
    out: Array,
    scratch: Array,  # [threads, RUN, 4, key_dim]
) -> None:
    span, head = divmod(task, v.shape[1])
    first, source, group = spans[span, 0], spans[span, 1], head // (v.shape[1] // k.shape[1])
    own_skip = skip[head] if len(skip) else np.float32(0)
    for save in range(spans[span, 2], spans[span, 3]):
        end, slot = saves[save, 0], saves[save, 1]
        if source < 0:
            for strip in range(states.shape[2]):
                for i in range(states.shape[3]):
                    _clear(states[slot, head, strip, i])
            source = slot
        for start in range(first, end, RUN):
            rows = slice(start, min(start + RUN, end))
            tokens = scratch[thread, : rows.stop - start]
            for row in range(start, rows.stop):
                _prepare(
                    q[row, group], k[row, group], log_decay[row, head], delta, tokens[row - start]
                )
            for strip, column in enumerate(range(0, v.shape[2], STRIP)):
                before, after = states[source, head, strip], states[slot, head, strip]
                values, results = v[rows, head, column:], out[rows, head, column:]
                _scan_strip(
                    tokens, values, gain[rows, head], delta, own_skip, before, after, results
                )
            source = slot
        first = end


@helper
def _clear(row: Array) -> None:
    for i in range(0, len(row), LANES):
        store(row, i, 0)


@helper
def _squares(row: Array) -> np.float32:
    sums = splat(0)
    for i in range(0, len(row), LANES):
        value = load(row, i, 0)
        sums = fma(value, value, sums)
    return total(sums)


@helper
def _prepare(q: Array, k: Array, log_decay: Array, delta: int, token: Array) -> None:
    scale(q, 1 / np.sqrt((_squares(q) + L2_EPS) * len(q)) if delta else 1.0, token[QUERY])
    scale(k, 1 / np.sqrt(_squares(k) + L2_EPS) if delta else 1.0, token[KEY])
    decay = exp(splat(log_decay[0]))
    for i in range(0, len(k), LANES):
        if len(log_decay) > 1:
            decay = exp(load(log_decay, i, 0))
        store(token[DECAY], i, decay)
        store(token[DECAYED_KEY], i, load(token[KEY], i, 0) * decay)


@intrinsic
def _prefetch_strip(_: Any, address: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        for offset in range(0, 4 * STRIP, 64):
            line = b.inttoptr(b.add(values[0], I64(offset)), ir.IntType(8).as_pointer())
            call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    return types.void(types.intp), generate


Strip = tuple[Vector, Vector]


@helper
def _load_strip(line: Array) -> Strip:
    return load(line, 0, 0), load(line, LANES, 0)


@helper
def _store_strip(line: Array, x: Strip) -> None:
    store(line, 0, x[0])
    store(line, LANES, x[1])


@helper
def _times(a: float, x: Strip) -> Strip:
    return a * x[0], a * x[1]


@helper
def _add_times(a: float, x: Strip, y: Strip) -> Strip:
    return fma(a, x[0], y[0]), fma(a, x[1], y[1])


@helper
def _scan_strip(
    tokens: Array,
    v: Array,
    gain: Array,
    delta: int,
    skip: float,
    before: Array,
    after: Array,
    out: Array,
) -> None:
    zeros = splat(0), splat(0)
    predicted = zeros  # Sᵀk
    # The first pass is bound by memory, so it fetches the next strip.
    ahead = np.int64(before.ctypes.data) + len(before) * 4 * STRIP
    for i in range(len(before)):
        _prefetch_strip(ahead + i * 4 * STRIP)
        if delta:
            line = _load_strip(two_vectors(before[i], 0))
            predicted = _add_times(tokens[0, DECAYED_KEY, i], line, predicted)
    for t in range(len(tokens)):
        token, following = tokens[t], tokens[min(t + 1, len(tokens) - 1), DECAYED_KEY]
        values = _load_strip(v[t])
        update = _times(gain[t], _add_times(-1.0, predicted, values))
        result, predicted = _times(skip, values), zeros
        for i in range(len(before)):
            line = _times(token[DECAY, i], _load_strip(two_vectors(before[i], 0)))
            line = _add_times(token[KEY, i], update, line)
            result = _add_times(token[QUERY, i], line, result)
            if delta:
                predicted = _add_times(following[i], line, predicted)
            _store_strip(two_vectors(after[i], 0), line)
        _store_strip(out[t], result)
        before = after
