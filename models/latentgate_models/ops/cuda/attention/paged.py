"""Paged causal attention with an online softmax, for prefill and decode in one batch.

One kernel serves two kinds of tile. A decode tile is one token with all the heads of a KV head, so
its keys are read once. A prefill tile is many tokens with one head. When decode tiles are too few
to fill the GPU, the keys are split among programs, and a second kernel merges their results.

To be batch-invariant, both kinds have the same number of rows, and the keys are cut into segments
at fixed positions. Each is summed from zero, and their results are joined in order, whether by one
program or by the second kernel. Keys that a token does not see add exactly nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops import Attention
from latentgate_models.ops.cuda.attention.kv_cache import load_block, store_kv
from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait
from latentgate_models.ops.cuda.planning import BLOCK_SIZE, Q_TILE, Plan

PROGRAMS = 512  # that keep a large GPU's memory busy
SPLITS = 16  # at most, of one token's keys
SEGMENTS = tl.constexpr(32)  # of the keys, when it is batch-invariant; the last has no end
MIN_DOT = 16  # side of a matmul on the tensor cores
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are scaled by this, since 2ˣ is one instruction
LOWEST = tl.constexpr(-1e30)  # the maximum of no scores; -inf would give NaN when subtracted


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    plan: Plan,
    config: Attention,
    out: Tensor,
    invariant: bool,
) -> None:
    (_, heads, head_dim), kv_heads = q.shape, k.shape[1]
    group, columns = heads // kv_heads, max(triton.next_power_of_2(head_dim), MIN_DOT)
    store_kv(k, v, kv_cache, plan.slots, columns)
    # Fetching two blocks ahead takes five stages, since a block's number is fetched first.
    stages = 5 if columns <= 128 else 1
    # With a wider head, a whole prefill tile would not fit in registers or shared memory.
    prefill_tokens = Q_TILE if columns <= (128 if invariant else 256) else MIN_DOT
    fewest_rows = max(prefill_tokens, group) if invariant else MIN_DOT
    options = {"launch_pdl": USE_PDL, "enable_fp_fusion": not invariant}

    def launch(tiles: Tensor, tokens: int, tile_heads: int, splits: int) -> None:
        count, parts = len(tiles) // 4, Q_TILE // tokens if tokens > 1 else 1
        # [tiles, heads, splits, (values, then their weight)]
        shape = count, heads, splits, 2 * columns
        partial = q.new_empty(shape, dtype=torch.float32) if splits > 1 else None
        _attend[count * parts, heads // tile_heads, splits](
            *(q, kv_cache, out, partial, tiles, plan.block_tables, config.sinks, config.horizons),
            *(float(config.scale), *q.stride()[:2], *out.stride()[:2]),
            WINDOW=config.window or 0,
            CHUNKED=config.chunked,
            CAP=float(config.soft_cap or 0),
            INVARIANT=invariant,
            PARTS=parts,
            TOKENS=tokens,
            GROUP=group,
            TILE_HEADS=tile_heads,
            ROWS=triton.next_power_of_2(max(tokens * tile_heads, fewest_rows)),
            KV_HEADS=kv_heads,
            DIM=head_dim,
            COLUMNS=columns,
            BLOCK_SIZE=BLOCK_SIZE,
            STRIDE=kv_cache.stride(2),
            num_stages=stages,
            **options,
        )
        merged = partial, out, tiles, *out.stride()[:2], head_dim, columns
        if partial is not None and invariant:
            _join_segments[count, heads](*merged, BLOCK_SIZE, **options)
        elif partial is not None:
            _merge[count, heads](*merged[:3], splits, *merged[3:], SPLITS, **options)

    if decodes := len(plan.decode_tiles) // 4:
        splits = min(max(PROGRAMS // (decodes * kv_heads), 1), SPLITS)
        if invariant:
            splits = SEGMENTS.value if splits > 2 else 1
        launch(plan.decode_tiles, 1, group, splits if config.horizons is None else 1)
    if len(plan.prefill_tiles):
        launch(plan.prefill_tiles, prefill_tokens, 1, 1)


@triton.jit
def _attend(
    q: tl.tensor,
    kv_cache: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
    scale: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    INVARIANT: tl.constexpr,
    PARTS: tl.constexpr,  # of a tile, each with TOKENS
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """The tile's rows are its tokens, each with TILE_HEADS heads."""
    tile, split, splits = tl.program_id(0) // PARTS, tl.program_id(2), tl.num_programs(2)
    first_row, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), block_tables + tl.load(tiles + 4 * tile + 3)
    if PARTS > 1:
        skipped = tl.minimum(tl.program_id(0) % PARTS * TOKENS, count)
        first_row, start = first_row + skipped, start + skipped
        count = tl.minimum(count - skipped, TOKENS)
    pdl_wait()
    if count == 0:
        return
    tokens = tl.arange(0, ROWS) // TILE_HEADS
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    rows, columns = (first_row + tokens).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < count)[:, None] & (columns < DIM)
    queries = tl.load(q + (rows * q_row + heads * q_head)[:, None] + columns, inside, 0.0)
    scale *= LOG2_E
    fp8: tl.constexpr = kv_cache.dtype.element_ty == tl.uint8
    if fp8 and queries.dtype == tl.bfloat16:  # codes become float16 in one instruction
        unit = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1), 1e-30)[:, None]
        queries, scale = (queries / unit).to(tl.float16), scale * unit

    end, oldest, ahead = start + count, 0, 0
    if horizons is not None:
        end = tl.load(horizons + first_row + count - 1) + 1
        ahead = (tl.load(horizons + rows, tokens < count, 0) - (start + tokens))[:, None]
        ahead = tl.maximum(ahead, 0)
    if WINDOW > 0:
        oldest = tl.maximum(start - WINDOW + 1, 0) // BLOCK_SIZE
    blocks, segments = tl.cdiv(end, BLOCK_SIZE), 1
    if INVARIANT:
        if split >= _segments(blocks):
            return
        if partial is None:
            segments = _segments(blocks)
    own = kv_cache + (tl.program_id(1) * TILE_HEADS // GROUP) * (2 * STRIDE)

    all_max = tl.full([ROWS], LOWEST, tl.float32)
    all_total = tl.zeros([ROWS], tl.float32)
    all_acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(segments):
        segment = split + step
        if INVARIANT:
            low = tl.maximum(_segment_start(segment), oldest)
            high = tl.where(segment + 1 < SEGMENTS, _segment_start(segment + 1), blocks)
        else:
            each = tl.cdiv(blocks - oldest, splits)
            low = oldest + split * each
            high = low + each
        row_max = tl.full([ROWS], LOWEST, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        if sinks is not None:  # a score with no value, which the first segment counts
            sink = tl.load(sinks + heads, tokens < count, 0.0).to(tl.float32) * LOG2_E
            lower: tl.constexpr = 40 if fp8 else 0  # or it would push weights out of float16
            row_max = tl.where(segment == 0, sink - lower, row_max)
            total += tl.where(segment == 0, 2.0**lower, 0.0)
        for number in range(low, tl.minimum(high, blocks)):
            block = own + tl.load(table + number).to(tl.int64) * (KV_HEADS * 2 * STRIDE)
            positions = number * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
            filled = end - number * BLOCK_SIZE
            keys, key_logs = load_block(block, filled, queries, False, DIM, BLOCK_SIZE)
            values, value_logs = load_block(block + STRIDE, filled, queries, True, DIM, BLOCK_SIZE)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            scores *= scale * tl.exp2(key_logs) if fp8 else scale
            if CAP > 0:
                scores = CAP * LOG2_E * (2 * tl.sigmoid(scores * (2 / (CAP * LOG2_E))) - 1)  # tanh
            if fp8:  # a weight carries its value's scale, within the range of float16
                scores += value_logs
            # Otherwise every row sees all of the block.
            if WINDOW > 0 or (number + 1) * BLOCK_SIZE > start:
                age = (start + tokens)[:, None] - positions[None, :]
                seen = age >= -ahead
                if CHUNKED:
                    seen = seen & (age <= ((start + tokens) % WINDOW)[:, None])
                elif WINDOW > 0:
                    seen = seen & (age < WINDOW)
                scores = tl.where(seen, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            masses = weights * tl.exp2(-value_logs) if fp8 else weights
            total, row_max = total * rescale + tl.sum(masses, 1), new_max
            acc = tl.dot(
                weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
            )
        if INVARIANT:
            all_max, all_total, all_acc = _join(all_max, all_total, all_acc, row_max, total, acc)
        else:
            all_max, all_total, all_acc = row_max, total, acc

    if not INVARIANT:
        all_total = tl.where(all_total == 0, 1.0, all_total)  # a split may have no keys
        all_acc = all_acc / all_total[:, None]
    elif partial is None:
        all_acc *= tl.div_rn(1.0, all_total)[:, None]
    if partial is None:
        tl.store(out + (rows * out_row + heads * out_head)[:, None] + columns, all_acc, inside)
    else:
        result = partial + ((tile * KV_HEADS * GROUP + heads) * splits + split) * (2 * COLUMNS)
        tl.store(result[:, None] + columns, all_acc, inside)
        if INVARIANT:
            tl.store(result + COLUMNS, all_max, tokens < count)
            tl.store(result + COLUMNS + 1, all_total, tokens < count)
        else:
            tl.store(result + COLUMNS, all_max + tl.log2(all_total), tokens < count)


@triton.jit
def _segment_start(segment: tl.tensor) -> tl.tensor:
    """In blocks. Segments grow, so that a fixed number of them suits any context."""
    return 2 * segment * (segment + 1)


@triton.jit
def _segments(blocks: tl.tensor) -> tl.tensor:
    return tl.sum((_segment_start(tl.arange(0, SEGMENTS)) < blocks).to(tl.int32), 0)


@triton.jit
def _join(
    all_max: tl.tensor,
    all_total: tl.tensor,
    all_acc: tl.tensor,
    row_max: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_max = tl.maximum(all_max, row_max)
    old, new = tl.exp2(all_max - new_max), tl.exp2(row_max - new_max)
    return new_max, all_total * old + total * new, all_acc * old[:, None] + acc * new[:, None]


@triton.jit
def _join_segments(
    partial: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    row, count, position = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    pdl_wait()
    if count == 0:
        return
    results = partial + (tl.program_id(0) * tl.num_programs(1) + head) * SEGMENTS * 2 * COLUMNS
    columns = tl.arange(0, COLUMNS)[None, :]
    row_max, total = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([1, COLUMNS], tl.float32)
    for segment in range(_segments(position // BLOCK_SIZE + 1)):
        result = results + segment * 2 * COLUMNS
        values, weight = tl.load(result + columns, columns < DIM, 0.0), result + tl.arange(0, 1)
        own_max, own_total = tl.load(weight + COLUMNS), tl.load(weight + COLUMNS + 1)
        row_max, total, acc = _join(row_max, total, acc, own_max, own_total, values)
    acc *= tl.div_rn(1.0, total)[:, None]
    tl.store(out + row * out_row + head * out_head + columns, acc, columns < DIM)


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
