"""Causal attention over pages, with a running softmax, for prompts and decoding in one batch.

One kernel serves two kinds of tile. A single token brings all the heads that share a key head, so
its keys are read once. A block of a prompt brings one head. When single tokens are too few to fill
the GPU, several programs each take a part of the keys, and a second kernel merges their results.

A layer's cache is [pages, kv_heads, (k, v), PAGE, head_dim].
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import Attention
from latentgate_models.ops.cuda.planning import BLOCK, PAGE, Plan
from latentgate_models.ops.cuda.relay import EARLY, take_turn

PROGRAMS = 512  # that keep a large GPU's memory busy
PARTS = 16  # at most, of one token's keys
SMALLEST = 16  # side of a product on the tensor cores
BITS = tl.constexpr(math.log2(math.e))  # scores are scaled by this, since 2ˣ is one instruction
NOTHING = tl.constexpr(-1e30)  # the peak of no scores; -inf would give NaN when subtracted


def attention(
    q: Tensor, k: Tensor, v: Tensor, pages: Tensor, plan: Plan, how: Attention, out: Tensor
) -> None:
    (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
    group, columns = heads // kv_heads, max(triton.next_power_of_2(head_dim), SMALLEST)
    sizes = {"KV_HEADS": kv_heads, "DIM": head_dim, "COLUMNS": columns, "PAGE": PAGE}
    stored = k, v, pages, plan.slots, *k.stride()[:2], *v.stride()[:2]
    _remember[(rows,)](*stored, triton.next_power_of_2(kv_heads), **sizes, launch_pdl=EARLY)
    # Fetching two pages ahead takes five stages, since a page's number is fetched first.
    stages = 5 if columns <= 128 else 1

    def launch(tiles: Tensor, tokens: int, together: int, parts: int) -> None:
        count = len(tiles) // 4
        # [tiles, heads, parts, (values, then the log of their weight)]
        shape = count, heads, parts, 2 * columns
        partial = q.new_empty(shape, dtype=torch.float32) if parts > 1 else None
        _attend[count, heads // together, parts](
            *(q, pages, out, partial, tiles, plan.tables, how.sinks, float(how.scale)),
            *(*q.stride()[:2], *out.stride()[:2]),
            WINDOW=how.window or 0,
            CAP=float(how.soft_cap or 0),
            GROUP=group,
            TOGETHER=together,
            ROWS=max(triton.next_power_of_2(tokens * together), SMALLEST),
            **sizes,
            num_stages=stages,
            launch_pdl=EARLY,
        )
        if partial is not None:
            merged = partial, out, tiles, parts, *out.stride()[:2]
            _merge[count, heads](*merged, head_dim, columns, PARTS, launch_pdl=EARLY)

    if singles := len(plan.singles) // 4:
        launch(plan.singles, 1, group, min(max(PROGRAMS // (singles * kv_heads), 1), PARTS))
    if len(plan.blocks):
        launch(plan.blocks, BLOCK, 1, 1)


@triton.jit
def _remember(
    k: tl.tensor,
    v: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    slot, inside = tl.load(slots + row).to(tl.int64), (head < KV_HEADS) & (columns < DIM)
    take_turn()
    if slot < 0:
        return
    key = tl.load(k + row * k_row + head * k_head + columns, inside)
    value = tl.load(v + row * v_row + head * v_head + columns, inside)
    place = pages + ((slot // PAGE * KV_HEADS + head) * 2 * PAGE + slot % PAGE) * DIM + columns
    tl.store(place, key, inside)
    tl.store(place + PAGE * DIM, value, inside)


@triton.jit
def _attend(
    q: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    TOGETHER: tl.constexpr,
    ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """The tile's rows are its tokens, each with TOGETHER heads."""
    tile, part, parts = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first_row, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), tables + tl.load(tiles + 4 * tile + 3)
    take_turn()
    if count == 0:
        return
    tokens = tl.arange(0, ROWS) // TOGETHER
    heads = tl.program_id(1) * TOGETHER + tl.arange(0, ROWS) % TOGETHER
    rows, columns = (first_row + tokens).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < count)[:, None] & (columns < DIM)
    queries = tl.load(q + (rows * q_row + heads * q_head)[:, None] + columns, inside, 0.0)

    end, oldest = start + count, 0
    if WINDOW > 0:
        oldest = tl.maximum(start - WINDOW + 1, 0) // PAGE
    each = tl.cdiv(tl.cdiv(end, PAGE) - oldest, parts)
    low = oldest + part * each
    high = tl.minimum(low + each, tl.cdiv(end, PAGE))

    peak = tl.full([ROWS], NOTHING, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    if sinks is not None:  # a score with no value, which the first part counts
        peak = tl.where(part == 0, tl.load(sinks + heads).to(tl.float32) * BITS, peak)
        total += tl.where(part == 0, 1.0, 0.0)
    own = pages + (tl.program_id(1) * TOGETHER // GROUP) * (2 * PAGE * DIM)
    within = tl.arange(0, PAGE)[:, None] * DIM + columns
    for number in range(low, high):
        place = own + tl.load(table + number).to(tl.int64) * (KV_HEADS * 2 * PAGE * DIM) + within
        positions = number * PAGE + tl.arange(0, PAGE)
        stored = (positions < end)[:, None] & (columns < DIM)  # the rest may hold NaN
        keys, values = tl.load(place, stored, 0.0), tl.load(place + PAGE * DIM, stored, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * BITS)
        if CAP > 0:
            scores = CAP * BITS * (2 * tl.sigmoid(scores * (2 / (CAP * BITS))) - 1)  # tanh
        if WINDOW > 0 or (number + 1) * PAGE > start:  # or else every row sees all of the page
            age = (start + tokens)[:, None] - positions[None, :]
            seen = age >= 0
            if WINDOW > 0:
                seen = seen & (age < WINDOW)
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total, peak = total * fade + tl.sum(weights, 1), higher
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )

    total = tl.where(total == 0, 1.0, total)  # a part may have no keys
    mixed = mixed / total[:, None]
    if partial is None:
        tl.store(out + (rows * out_row + heads * out_head)[:, None] + columns, mixed, inside)
    else:
        result = partial + ((tile * KV_HEADS * GROUP + heads) * parts + part) * (2 * COLUMNS)
        tl.store(result[:, None] + columns, mixed, inside)
        tl.store(result + COLUMNS, peak + tl.log2(total), tokens < count)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    row, count = tl.load(tiles + 4 * tile).to(tl.int64), tl.load(tiles + 4 * tile + 1)
    take_turn()
    if count == 0:
        return
    each, columns = tl.arange(0, PARTS), tl.arange(0, COLUMNS)
    results = partial + ((tile * tl.num_programs(1) + head) * parts + each) * (2 * COLUMNS)
    logs = tl.load(results + COLUMNS, each < parts, float("-inf"))
    inside = (each < parts)[:, None] & (columns < DIM)[None, :]
    values = tl.load(results[:, None] + columns[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * out_row + head * out_head + columns, mixed, columns < DIM)
