"""Sampling and logprobs, without sorting the vocabulary. A task is one row of logits."""

import numpy as np

from latentgate_models.ops.cpu.vector import (
    INFINITY,
    LANES,
    Array,
    exponentiate,
    helper,
    if_bit,
    if_less,
    largest,
    load,
    scale,
    splat,
    store,
    total,
)

TILE = 16 * LANES  # tokens that a search passes over at once


@helper
def _above(mass: Array, threshold: float, weighed: bool) -> np.float32:
    """The sum, or else the number, of the masses that reach `threshold`."""
    sums = splat(0)
    for i in range(0, len(mass), LANES):
        x = load(mass, i, -1)
        sums = sums + if_less(x, threshold, 0, x if weighed else splat(1))
    return total(sums)


@helper
def _threshold(mass: Array, spare: Array, threshold: float, goal: float, weighed: bool) -> float:
    """The highest threshold, from `threshold` up, at which `_above` still reaches `goal`."""
    # Few tokens matter, so first gather a small set that is sure to hold the answer.
    low = 1.0
    while low > threshold and _above(mass, low, weighed) < goal:
        low = low / 64 if low > 1e-9 else 0.0
    low, count = max(low, threshold), 0
    for start in range(0, len(mass), LANES):
        if _above(mass[start : start + LANES], low, False):
            for x in mass[start : start + LANES]:
                spare[count] = x
                count += x >= low
    high = 2.0
    while high - low > 1e-8 * high and high > 1e-30:
        middle = (low + high) / 2
        if _above(spare[:count], middle, weighed) >= goal:
            low = middle
        else:
            high = middle
    return low


@helper
def _inverse_cdf(mass: Array, threshold: float, point: float) -> int:
    """The token at which the running sum of the masses that reach `threshold` passes `point`."""
    last = 0
    for start in range(0, len(mass), TILE):
        tile = _above(mass[start : start + TILE], threshold, True)
        if tile:
            last = start
            if point < tile:
                break
            point -= tile
    else:
        point = np.inf  # rounding carried it past the end
    token = last
    for i, x in enumerate(mass[last : last + TILE]):
        if x >= np.float32(threshold) and x > 0 and point >= 0:
            token, point = last + i, point - x
    return token


def sample(
    task: int,
    thread: int,
    logits: Array,  # [rows, vocabulary]
    integers: Array,  # [tasks, (row, top_k, first and end penalty, row of `allowed` or -1, token)]
    floats: Array,  # [tasks, (uniform, temperature, top_p, min_p)]
    penalized: Array,  # [penalties], their tokens
    penalties: Array,
    biases: Array,
    allowed: Array,  # [masks, words]
    scratch: Array,  # [threads, 2, vocabulary]
) -> None:
    params, mass, spare = integers[task], scratch[thread, 0], scratch[thread, 1]
    uniform, temperature, top_p, min_p = (
        floats[task, 0],
        floats[task, 1],
        floats[task, 2],
        floats[task, 3],
    )
    source = logits[params[0]]
    if params[2] < params[3] or params[4] >= 0:
        scale(source, 1, spare)
        source = spare
    for entry in range(params[2], params[3]):
        old, penalty = source[penalized[entry]], penalties[entry]
        source[penalized[entry]] = (old / penalty if old > 0 else old * penalty) + biases[entry]
    if params[4] >= 0:
        for i in range(0, len(source), LANES):
            bits = allowed[params[4], i // 32] >> i % 32
            store(source, i, if_bit(bits, load(source, i, 0), -INFINITY))

    top = largest(source)
    kept = exponentiate(source, top, min(1 / temperature, 1e30) if temperature else 1.0, mass)
    if not kept >= 1:  # NaN, which an infinite `top` causes too
        params[5] = -1
    elif temperature == 0:
        start = 0
        while largest(source[start : start + TILE]) < top:
            start += TILE
        while source[start] < top:
            start += 1
        params[5] = start
    else:
        threshold = 0.0
        if 0 < params[1] < len(mass):
            threshold = _threshold(mass, spare, threshold, params[1], False)
            kept = _above(mass, threshold, True)
        if top_p < 1:
            threshold = _threshold(mass, spare, threshold, max(top_p * kept, 1.0), True)
        threshold = max(threshold, min_p)
        kept = _above(mass, threshold, True) if threshold else kept
        params[5] = _inverse_cdf(mass, threshold, np.float64(uniform) * kept)


def logprobs(
    task: int,
    thread: int,
    logits: Array,
    rows: Array,  # [tasks]
    tokens: Array,  # [tasks, 1 + top]: the row's own token, then room for the likeliest
    out: Array,  # [tasks, 1 + top]
    scratch: Array,
) -> None:
    source, best, values = logits[rows[task]], tokens[task, 1:], out[task, 1:]
    out[task, 0] = source[tokens[task, 0]]
    for rank in range(len(best)):
        best[rank], values[rank] = 0, -INFINITY
    top = -INFINITY
    for start in range(0, len(source), TILE):
        tile = source[start : start + TILE]
        high = largest(tile)
        top = max(top, high)
        if len(best) and high > values[-1]:
            for i, x in enumerate(tile):
                rank = len(best) - 1
                if x > values[rank]:
                    while rank and x > values[rank - 1]:
                        best[rank], values[rank] = best[rank - 1], values[rank - 1]
                        rank -= 1
                    best[rank], values[rank] = start + i, x
    log_total = np.log(exponentiate(source, top, 1, scratch[thread, 0]))
    for rank in range(out.shape[1]):
        out[task, rank] = out[task, rank] - top - log_total
