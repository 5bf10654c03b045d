"""Choosing and scoring tokens, without sorting the vocabulary. A task is one row of logits."""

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

RUN = 16 * LANES  # tokens that a search passes over at once


@helper
def _above(mass: Array, floor: float, weighed: bool) -> np.float32:
    """The sum, or else the number, of the masses that reach `floor`."""
    sums = splat(0)
    for i in range(0, len(mass), LANES):
        x = load(mass, i, -1)
        sums = sums + if_less(x, floor, 0, x if weighed else splat(1))
    return total(sums)


@helper
def _highest_floor(mass: Array, spare: Array, floor: float, goal: float, weighed: bool) -> float:
    """The highest floor, from `floor` up, at which `_above` still reaches `goal`."""
    # Few tokens matter, so first gather a small set that is sure to hold the answer.
    low = 1.0
    while low > floor and _above(mass, low, weighed) < goal:
        low = low / 64 if low > 1e-9 else 0.0
    low, count = max(low, floor), 0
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
def _covering(mass: Array, floor: float, point: float) -> int:
    """The token at which the running sum of the masses that reach `floor` passes `point`."""
    last = 0
    for start in range(0, len(mass), RUN):
        run = _above(mass[start : start + RUN], floor, True)
        if run:
            last = start
            if point < run:
                break
            point -= run
    else:
        point = np.inf  # rounding carried it past the end
    token = last
    for i, x in enumerate(mass[last : last + RUN]):
        if x >= np.float32(floor) and x > 0 and point >= 0:
            token, point = last + i, point - x
    return token


def sample(
    task: int,
    thread: int,
    logits: Array,  # [rows, vocabulary]
    whole: Array,  # [draws, (row, top_k, first edit, end edit, row of `allowed` or -1, the token)]
    real: Array,  # [draws, (uniform, temperature, top_p, min_p)]
    edited: Array,  # [edits]
    penalties: Array,
    biases: Array,
    allowed: Array,  # [masks, words]
    scratch: Array,  # [threads, 2, vocabulary]
) -> None:
    draw, mass, spare = whole[task], scratch[thread, 0], scratch[thread, 1]
    uniform, temperature, top_p, min_p = real[task, 0], real[task, 1], real[task, 2], real[task, 3]
    source = logits[draw[0]]
    if draw[2] < draw[3] or draw[4] >= 0:
        scale(source, 1, spare)
        source = spare
    for edit in range(draw[2], draw[3]):
        old, penalty = source[edited[edit]], penalties[edit]
        source[edited[edit]] = (old / penalty if old > 0 else old * penalty) + biases[edit]
    if draw[4] >= 0:
        for i in range(0, len(source), LANES):
            bits = allowed[draw[4], i // 32] >> i % 32
            store(source, i, if_bit(bits, load(source, i, 0), -INFINITY))

    top = largest(source)
    kept = exponentiate(source, top, min(1 / temperature, 1e30) if temperature else 1.0, mass)
    if not kept >= 1:  # NaN, which an infinite `top` causes too
        draw[5] = -1
    elif temperature == 0:
        start = 0
        while largest(source[start : start + RUN]) < top:
            start += RUN
        while source[start] < top:
            start += 1
        draw[5] = start
    else:
        floor = 0.0
        if 0 < draw[1] < len(mass):
            floor = _highest_floor(mass, spare, floor, draw[1], False)
            kept = _above(mass, floor, True)
        if top_p < 1:
            floor = _highest_floor(mass, spare, floor, max(top_p * kept, 1.0), True)
        floor = max(floor, min_p)
        kept = _above(mass, floor, True) if floor else kept
        draw[5] = _covering(mass, floor, np.float64(uniform) * kept)


def score(
    task: int,
    thread: int,
    logits: Array,
    rows: Array,  # [scores]
    tokens: Array,  # [scores, 1 + top]: the token to score, then room for the likeliest
    logprobs: Array,  # [scores, 1 + top]
    scratch: Array,
) -> None:
    source, best, values = logits[rows[task]], tokens[task, 1:], logprobs[task, 1:]
    logprobs[task, 0] = source[tokens[task, 0]]
    for rank in range(len(best)):
        best[rank], values[rank] = 0, -INFINITY
    top = -INFINITY
    for start in range(0, len(source), RUN):
        run = source[start : start + RUN]
        high = largest(run)
        top = max(top, high)
        if len(best) and high > values[-1]:
            for i, x in enumerate(run):
                rank = len(best) - 1
                if x > values[rank]:
                    while rank and x > values[rank - 1]:
                        best[rank], values[rank] = best[rank - 1], values[rank - 1]
                        rank -= 1
                    best[rank], values[rank] = start + i, x
    log_total = np.log(exponentiate(source, top, 1, scratch[thread, 0]))
    for rank in range(logprobs.shape[1]):
        logprobs[task, rank] = logprobs[task, rank] - top - log_total
