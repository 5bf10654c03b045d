"""Chooses tokens on the device, one program for each sampling row.

Nothing is sorted. Every filter keeps the logits from a threshold up, which bisection finds.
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
from latentgate_models.ops.reference import apply_penalties

TILE = 8192
MASSLESS = tl.constexpr(-100.0)  # a level under this has no mass in float32


def sample(logits: Tensor, rows: Sequence[SamplingRow], invariant: bool) -> Tensor:
    """[rows] int32. Float32 logits are added in another order, so `invariant` widens all."""
    indices: Sequence[int] = [params.row for params in rows]
    if invariant or any(params.penalties or params.allowed is not None for params in rows):
        logits, indices = _penalized_and_masked(logits, rows), range(len(rows))
    size = logits.shape[1]
    settings = [
        (row, d.uniform, d.temperature, min(d.top_k, size), d.top_p, d.min_p)
        for row, d in zip(indices, rows, strict=True)
    ]
    table = upload(np.array(settings, np.float32), logits.device)  # exact for integers below 2²⁴
    tokens = logits.new_empty(len(rows), dtype=torch.int32)
    tile = min(triton.next_power_of_2(size), TILE)
    _sample[(len(rows),)](logits, table, tokens, logits.stride(0), size, tile, num_warps=16)
    return tokens


def _penalized_and_masked(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """[rows, vocabulary] float32"""
    device, size = logits.device, logits.shape[1]
    own = logits[upload(np.array([params.row for params in rows]), device)].float()
    penalties = [
        (d.penalties.tokens + np.int64(i * size), *d.penalties[1:])
        for i, d in enumerate(rows)
        if d.penalties
    ]
    if penalties:
        apply_penalties(
            own.view(-1), *(upload(np.concatenate(p), device) for p in zip(*penalties, strict=True))
        )
    if masks := {i: params.allowed for i, params in enumerate(rows) if params.allowed is not None}:
        masked, words = (upload(np.array(list(p)), device) for p in (masks, masks.values()))
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        own[masked] = own[masked].masked_fill(bits.flatten(1)[:, :size] == 0, -torch.inf)
    return own


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    params = table + 6 * tl.program_id(0)
    row = logits + tl.load(params).to(tl.int64) * stride
    uniform, temperature, top_k = tl.load(params + 1), tl.load(params + 2), tl.load(params + 3)
    top_p, min_p = tl.load(params + 4), tl.load(params + 5)

    best = tl.full([TILE], float("-inf"), tl.float32)
    places = tl.zeros([TILE], tl.int32)
    for first in range(0, SIZE, TILE):
        values = _levels(row, first, 0.0, 1.0, SIZE, TILE)
        values = tl.where(values == values, values, float("inf"))  # so that NaN wins
        places = tl.where(values > best, first + tl.arange(0, TILE), places)
        best = tl.maximum(best, values)
    top = tl.max(best, 0)
    token = tl.min(tl.where(best == top, places, SIZE), 0)

    if tl.abs(top) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        inv_temp, threshold = 1 / tl.maximum(temperature, 1e-30), tl.full([], MASSLESS, tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            threshold = _threshold(row, top, inv_temp, threshold, top_k, False, SIZE, TILE)
        if top_p < 1:
            wanted = top_p * _total(row, top, inv_temp, threshold, SIZE, TILE)
            threshold = tl.maximum(
                threshold, tl.log((1 - top_p) / SIZE) - 1
            )  # all below add up to less
            threshold = _threshold(row, top, inv_temp, threshold, wanted, True, SIZE, TILE)
        if min_p > 0:
            threshold = tl.maximum(threshold, tl.minimum(tl.log(min_p), 0.0))
        token = _inverse_cdf(row, top, inv_temp, threshold, uniform, SIZE, TILE)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _levels(
    row: tl.tensor,
    first: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    tokens = first + tl.arange(0, TILE)
    return (tl.load(row + tokens, tokens < SIZE, float("-inf")).to(tl.float32) - top) * inv_temp


@triton.jit
def _masses(levels: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(levels >= threshold, tl.exp(levels), 0.0)


@triton.jit
def _total(
    row: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    threshold: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for first in range(0, SIZE, TILE):
        sums += _masses(_levels(row, first, top, inv_temp, SIZE, TILE), threshold)
    return tl.sum(sums, 0)


@triton.jit
def _threshold(
    row: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest level, from `low` up, that keeps the `wanted` mass or count of tokens.

    Each end moves to a level that some token has, so the search is exact and short.
    """
    high = tl.zeros([], tl.float32)
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        kept, above = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        below = tl.full([TILE], float("-inf"), tl.float32)
        for first in range(0, SIZE, TILE):
            levels = _levels(row, first, top, inv_temp, SIZE, TILE)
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
def _inverse_cdf(
    row: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    threshold: tl.tensor,
    uniform: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The last token with mass that starts at or before the target; rounding cannot miss it."""
    target = uniform * _total(row, top, inv_temp, threshold, SIZE, TILE)
    running, before = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    chosen = tl.zeros([], tl.int32)
    for first in range(0, SIZE, TILE):
        mass = tl.sum(_masses(_levels(row, first, top, inv_temp, SIZE, TILE), threshold), 0)
        reached = (mass > 0) & (running <= target)
        chosen, before = tl.where(reached, first, chosen), tl.where(reached, running, before)
        running += mass
    masses = _masses(_levels(row, chosen, top, inv_temp, SIZE, TILE), threshold)
    tokens = chosen + tl.arange(0, TILE)
    starts = before + (tl.cumsum(masses, 0) - masses)
    earliest = tl.min(tl.where(masses > 0, tokens, SIZE), 0)
    return tl.max(tl.where((masses > 0) & (starts <= target), tokens, earliest), 0)
