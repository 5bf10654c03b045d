"""Paged causal attention with an online softmax, for prefill and decode in one batch.

One kernel serves two kinds of tile. A decode tile is one token with all the heads of a KV head, so
its keys are read once. A prefill tile is many tokens with one head. When decode tiles are too few
to fill the GPU, the keys are split among programs, and a second kernel merges their results.

A layer's cache is [blocks, kv_heads, (k, v), BLOCK_SIZE, head_dim].
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import Attention
from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait
from latentgate_models.ops.cuda.planning import BLOCK_SIZE, Q_TILE, Plan

PROGRAMS = 512  # that keep a large GPU's memory busy
SPLITS = 16  # at most, of one token's keys
MIN_DOT = 16  # side of a matmul on the tensor cores
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are scaled by this, since 2ˣ is one instruction
LOWEST = tl.constexpr(-1e30)  # the maximum of no scores; -inf would give NaN when subtracted


def attention(
    q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, plan: Plan, config: Attention, out: Tensor
) -> None:
    (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
    group, columns = heads // kv_heads, max(triton.next_power_of_2(head_dim), MIN_DOT)
    sizes = {"KV_HEADS": kv_heads, "DIM": head_dim, "COLUMNS": columns, "BLOCK_SIZE": BLOCK_SIZE}
    stored = k, v, kv_cache, plan.slots, *k.stride()[:2], *v.stride()[:2]
    _store_kv[(rows,)](*stored, triton.next_power_of_2(kv_heads), **sizes, launch_pdl=USE_PDL)
    # Fetching two blocks ahead takes five stages, since a block's number is fetched first.
    stages = 5 if columns <= 128 else 1

    def launch(tiles: Tensor, tokens: int, tile_heads: int, splits: int) -> None:
        count = len(tiles) // 4
        # [tiles, heads, splits, (values, then the log of their weight)]
        shape = count, heads, splits, 2 * columns
        partial = q.new_empty(shape, dtype=torch.float32) if splits > 1 else None
        _attend[count, heads // tile_heads, splits](
            *(
                q,
                kv_cache,
                out,
                partial,
                tiles,
                plan.block_tables,
                config.sinks,
                float(config.scale),
            ),
            *(*q.stride()[:2], *out.stride()[:2]),
            WINDOW=config.window or 0,
            CHUNKED=config.chunked,
            CAP=float(config.soft_cap or 0),
            GROUP=group,
            TILE_HEADS=tile_heads,
            ROWS=max(triton.next_power_of_2(tokens * tile_heads), MIN_DOT),
            **sizes,
            num_stages=stages,
            launch_pdl=USE_PDL,
        )
        if partial is not None:
            merged = partial, out, tiles, splits, *out.stride()[:2]
            _merge[count, heads](*merged, head_dim, columns, SPLITS, launch_pdl=USE_PDL)

    if decodes := len(plan.decode_tiles) // 4:
        launch(plan.decode_tiles, 1, group, min(max(PROGRAMS // (decodes * kv_heads), 1), SPLITS))
    if len(plan.prefill_tiles):
        launch(plan.prefill_tiles, Q_TILE, 1, 1)


@triton.jit
def _store_kv(
    k: tl.tensor,
    v: tl.tensor,
    kv_cache: tl.tensor,
    slots: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    slot, inside = tl.load(slots + row).to(tl.int64), (head < KV_HEADS) & (columns < DIM)
    pdl_wait()
    if slot < 0:
        return
    key = tl.load(k + row * k_row + head * k_head + columns, inside)
    value = tl.load(v + row * v_row + head * v_head + columns, inside)
    place = (
        kv_cache
        + ((slot // BLOCK_SIZE * KV_HEADS + head) * 2 * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM
        + columns
    )
    tl.store(place, key, inside)
    tl.store(place + BLOCK_SIZE * DIM, value, inside)


@triton.jit
def _attend(
    q: tl.tensor,
    kv_cache: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The tile's rows are its tokens, each with TILE_HEADS heads."""
    tile, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first_row, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), block_tables + tl.load(tiles + 4 * tile + 3)
    pdl_wait()
    if count == 0:
        return
    tokens = tl.arange(0, ROWS) // TILE_HEADS
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    rows, columns = (first_row + tokens).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < count)[:, None] & (columns < DIM)
    queries = tl.load(q + (rows * q_row + heads * q_head)[:, None] + columns, inside, 0.0)

    end, oldest = start + count, 0
    if WINDOW > 0:
        oldest = tl.maximum(start - WINDOW + 1, 0) // BLOCK_SIZE
    each = tl.cdiv(tl.cdiv(end, BLOCK_SIZE) - oldest, splits)
    low = oldest + split * each
    high = tl.minimum(low + each, tl.cdiv(end, BLOCK_SIZE))

    row_max = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    if sinks is not None:  # a score with no value, which the first split counts
        row_max = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, row_max)
        total += tl.where(split == 0, 1.0, 0.0)
    own = kv_cache + (tl.program_id(1) * TILE_HEADS // GROUP) * (2 * BLOCK_SIZE * DIM)
    within = tl.arange(0, BLOCK_SIZE)[:, None] * DIM + columns
    for number in range(low, high):
        place = (
            own + tl.load(table + number).to(tl.int64) * (KV_HEADS * 2 * BLOCK_SIZE * DIM) + within
        )
        positions = number * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        stored = (positions < end)[:, None] & (columns < DIM)  # the rest may hold NaN
        keys, values = tl.load(place, stored, 0.0), tl.load(place + BLOCK_SIZE * DIM, stored, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        if CAP > 0:
            scores = CAP * LOG2_E * (2 * tl.sigmoid(scores * (2 / (CAP * LOG2_E))) - 1)  # tanh
        # Otherwise every row sees all of the block.
        if WINDOW > 0 or (number + 1) * BLOCK_SIZE > start:
            age = (start + tokens)[:, None] - positions[None, :]
            seen = age >= 0
            if CHUNKED:
                seen = seen & (age <= ((start + tokens) % WINDOW)[:, None])
            elif WINDOW > 0:
                seen = seen & (age < WINDOW)
            scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        total, row_max = total * rescale + tl.sum(weights, 1), new_max
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )

    total = tl.where(total == 0, 1.0, total)  # a split may have no keys
    acc = acc / total[:, None]
    if partial is None:
        tl.store(out + (rows * out_row + heads * out_head)[:, None] + columns, acc, inside)
    else:
        result = partial + ((tile * KV_HEADS * GROUP + heads) * splits + split) * (2 * COLUMNS)
        tl.store(result[:, None] + columns, acc, inside)
        tl.store(result + COLUMNS, row_max + tl.log2(total), tokens < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    row, count = tl.load(tiles + 4 * tile).to(tl.int64), tl.load(tiles + 4 * tile + 1)
    pdl_wait()
    if count == 0:
        return
    each, columns = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    results = partial + ((tile * tl.num_programs(1) + head) * splits + each) * (2 * COLUMNS)
    logs = tl.load(results + COLUMNS, each < splits, float("-inf"))
    inside = (each < splits)[:, None] & (columns < DIM)[None, :]
    values = tl.load(results[:, None] + columns[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    acc = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * out_row + head * out_head + columns, acc, columns < DIM)
