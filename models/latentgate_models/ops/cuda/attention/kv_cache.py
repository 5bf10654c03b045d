"""The KV cache's layout. A layer's is [blocks, kv_heads, (k, v), BLOCK_SIZE, head_dim].

In FP8 it is bytes, and a block's codes are followed by the float32 log₂ of each token's scale. A
token's codes thus depend on no other token, and need no calibration. The tensor cores take four
tokens of a value's column from one word, so those are [BLOCK_SIZE / 4, head_dim, 4]. A word is read
whole, so no code is ever NaN, even in a new cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.cuda.matmul.fp8 import decode_e4m3, encode_e4m3
from latentgate_models.ops.cuda.pdl import USE_PDL, pdl_wait
from latentgate_models.ops.cuda.planning import BLOCK_SIZE

FP8 = torch.uint8  # the type of a cache in FP8
SCALE_BYTES = 4
_WORD = tl.constexpr(4)  # tokens


def cache_shape(kv_heads: int, head_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Of a block."""
    return kv_heads, 2, BLOCK_SIZE, head_dim + SCALE_BYTES * (dtype == FP8)


def store_kv(k: Tensor, v: Tensor, kv_cache: Tensor, slots: Tensor, columns: int) -> None:
    rows, kv_heads, head_dim = k.shape
    _store_kv[(rows,)](
        *(k, v, kv_cache, slots, *k.stride()[:2], *v.stride()[:2]),
        *(triton.next_power_of_2(kv_heads), kv_heads, head_dim, columns),
        *(BLOCK_SIZE, kv_cache.stride(2)),
        launch_pdl=USE_PDL,
    )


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
    STRIDE: tl.constexpr,  # from a block's keys to its values
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    slot, inside = tl.load(slots + row).to(tl.int64), (head < KV_HEADS) & (columns < DIM)
    pdl_wait()
    if slot < 0:
        return
    key = tl.load(k + row * k_row + head * k_head + columns, inside, 0.0)
    value = tl.load(v + row * v_row + head * v_head + columns, inside, 0.0)
    blocks = kv_cache + (slot // BLOCK_SIZE * KV_HEADS + head) * (2 * STRIDE)
    _store_rows(blocks, slot % BLOCK_SIZE, key, head < KV_HEADS, 1, DIM, BLOCK_SIZE)
    _store_rows(blocks + STRIDE, slot % BLOCK_SIZE, value, head < KV_HEADS, _WORD, DIM, BLOCK_SIZE)


@triton.jit
def _store_rows(
    blocks: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    TOGETHER: tl.constexpr,  # tokens whose codes alternate
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each head's row goes to the same token of that head's block."""
    columns = tl.arange(0, rows.shape[1])[None, :]
    if blocks.dtype.element_ty == tl.uint8:
        rows, scales = encode_e4m3(rows)
        tl.store(_scales(blocks, DIM, BLOCK_SIZE) + token, tl.log2(scales)[:, None], real)
        places = blocks + (token // TOGETHER * DIM + columns) * TOGETHER + token % TOGETHER
    else:
        places = blocks + token * DIM + columns
    tl.store(places, rows, real & (columns < DIM))


@triton.jit
def load_block(
    block: tl.tensor,
    count: tl.tensor,
    like: tl.tensor,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its keys or values, with the type and columns of `like`, and [1, tokens] logs of their
    scales. Tokens after the first `count` may hold NaN, and are read as finite."""
    fp8: tl.constexpr = block.dtype.element_ty == tl.uint8
    together: tl.constexpr = _WORD if fp8 and VALUES else 1
    firsts = tl.arange(0, BLOCK_SIZE // together)[:, None] * together
    columns = tl.arange(0, like.shape[1] * together)[None, :]
    rows = tl.load(
        block + (firsts * DIM + columns), (firsts < count) & (columns < DIM * together), 0
    )
    logs = 0.0
    if fp8:
        rows = rows.reshape(BLOCK_SIZE // together, like.shape[1], together).permute(0, 2, 1)
        rows = decode_e4m3(rows.reshape(BLOCK_SIZE, like.shape[1])).to(like.dtype)
        tokens = tl.arange(0, BLOCK_SIZE)
        logs = tl.load(_scales(block, DIM, BLOCK_SIZE) + tokens, tokens < count, 0.0)[None, :]
    return rows, logs


@triton.jit
def _scales(block: tl.tensor, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return (block + BLOCK_SIZE * DIM).to(tl.pointer_type(tl.float32), bitcast=True)
