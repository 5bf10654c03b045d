"""Chooses tokens on the device, one program for each draw.

Nothing is sorted. Every filter keeps the logits from some floor up, and bisection finds the floor.
A token's level is (logit - largest logit) / temperature, the log of its mass.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import SamplingRow
from latentgate_models.ops.cuda.transfer import upload
from latentgate_models.ops.reference import edit

STRIP = 8192
MASSLESS = tl.constexpr(-100.0)  # a level under this has no mass in float32


def sample(logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
    """[draws] int32"""
    rows: Sequence[int] = [draw.row for draw in draws]
    if any(draw.penalties or draw.allowed is not None for draw in draws):
        logits, rows = _edited(logits, draws), range(len(draws))
    size = logits.shape[1]
    settings = [
        (row, d.uniform, d.temperature, min(d.top_k, size), d.top_p, d.min_p)
        for row, d in zip(rows, draws, strict=True)
    ]
    table = upload(np.array(settings, np.float32), logits.device)  # exact for integers below 2²⁴
    tokens = logits.new_empty(len(draws), dtype=torch.int32)
    strip = min(triton.next_power_of_2(size), STRIP)
    _sample[(len(draws),)](logits, table, tokens, logits.stride(0), size, strip, num_warps=16)
    return tokens


def _edited(logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
    """[draws, vocabulary] float32"""
    device, size = logits.device, logits.shape[1]
    own = logits[upload(np.array([draw.row for draw in draws]), device)].float()
    edits = [
        (d.penalties.tokens + np.int64(i * size), *d.penalties[1:])
        for i, d in enumerate(draws)
        if d.penalties
    ]
    if edits:
        edit(own.view(-1), *(upload(np.concatenate(p), device) for p in zip(*edits, strict=True)))
    if masks := {i: draw.allowed for i, draw in enumerate(draws) if draw.allowed is not None}:
        rows, words = (upload(np.array(list(p)), device) for p in (masks, masks.values()))
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        own[rows] = own[rows].masked_fill(bits.flatten(1)[:, :size] == 0, -torch.inf)
    return own


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    draw = table + 6 * tl.program_id(0)
    row = logits + tl.load(draw).to(tl.int64) * stride
    uniform, temperature, top_k = tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3)
    top_p, min_p = tl.load(draw + 4), tl.load(draw + 5)

    best = tl.full([STRIP], float("-inf"), tl.float32)
    places = tl.zeros([STRIP], tl.int32)
    for first in range(0, SIZE, STRIP):
        values = _levels(row, first, 0.0, 1.0, SIZE, STRIP)
        values = tl.where(values == values, values, float("inf"))  # so that NaN wins
        places = tl.where(values > best, first + tl.arange(0, STRIP), places)
        best = tl.maximum(best, values)
    top = tl.max(best, 0)
    token = tl.min(tl.where(best == top, places, SIZE), 0)

    if tl.abs(top) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        cold, floor = 1 / tl.maximum(temperature, 1e-30), tl.full([], MASSLESS, tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            floor = _floor(row, top, cold, floor, top_k, False, SIZE, STRIP)
        if top_p < 1:
            wanted = top_p * _total(row, top, cold, floor, SIZE, STRIP)
            floor = tl.maximum(floor, tl.log((1 - top_p) / SIZE) - 1)  # all below add up to less
            floor = _floor(row, top, cold, floor, wanted, True, SIZE, STRIP)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(tl.log(min_p), 0.0))
        token = _covering(row, top, cold, floor, uniform, SIZE, STRIP)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _levels(
    row: tl.tensor,
    first: tl.tensor,
    top: tl.tensor,
    cold: tl.tensor,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tensor:
    tokens = first + tl.arange(0, STRIP)
    return (tl.load(row + tokens, tokens < SIZE, float("-inf")).to(tl.float32) - top) * cold


@triton.jit
def _masses(levels: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(levels >= floor, tl.exp(levels), 0.0)


@triton.jit
def _total(
    row: tl.tensor,
    top: tl.tensor,
    cold: tl.tensor,
    floor: tl.tensor,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([STRIP], tl.float32)
    for first in range(0, SIZE, STRIP):
        sums += _masses(_levels(row, first, top, cold, SIZE, STRIP), floor)
    return tl.sum(sums, 0)


@triton.jit
def _floor(
    row: tl.tensor,
    top: tl.tensor,
    cold: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tensor:
    """The highest level, from `low` up, that keeps the `wanted` mass or count of tokens.

    Each end moves to a level that some token has, so the search is exact and short.
    """
    high = tl.zeros([], tl.float32)
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        kept, above = tl.zeros([STRIP], tl.float32), tl.zeros([STRIP], tl.float32)
        below = tl.full([STRIP], float("-inf"), tl.float32)
        for first in range(0, SIZE, STRIP):
            levels = _levels(row, first, top, cold, SIZE, STRIP)
            if BY_MASS:
                kept += _masses(levels, middle)
            else:
                kept += tl.where(levels >= middle, 1.0, 0.0)
            above = tl.where(levels >= middle, tl.minimum(above, levels), above)
            below = tl.where(levels >= middle, below, tl.maximum(below, levels))
        if tl.sum(kept, 0) >= wanted:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low


@triton.jit
def _covering(
    row: tl.tensor,
    top: tl.tensor,
    cold: tl.tensor,
    floor: tl.tensor,
    uniform: tl.tensor,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tensor:
    """The last token with mass that starts at or before the target; rounding cannot miss it."""
    target = uniform * _total(row, top, cold, floor, SIZE, STRIP)
    running, before = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    chosen = tl.zeros([], tl.int32)
    for first in range(0, SIZE, STRIP):
        mass = tl.sum(_masses(_levels(row, first, top, cold, SIZE, STRIP), floor), 0)
        reached = (mass > 0) & (running <= target)
        chosen, before = tl.where(reached, first, chosen), tl.where(reached, running, before)
        running += mass
    masses = _masses(_levels(row, chosen, top, cold, SIZE, STRIP), floor)
    tokens = chosen + tl.arange(0, STRIP)
    starts = before + (tl.cumsum(masses, 0) - masses)
    earliest = tl.min(tl.where(masses > 0, tokens, SIZE), 0)
    return tl.max(tl.where((masses > 0) & (starts <= target), tokens, earliest), 0)
