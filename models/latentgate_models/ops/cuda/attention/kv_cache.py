"""The KV cache's layout. A layer's is [blocks, kv_heads, (k, v), BLOCK_SIZE, head_dim].

In FP8 it is bytes, and a block's codes are followed by a float32 scale for each of its tokens. A
token's codes thus depend on no other token, and need no calibration.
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
    _store_rows(blocks, slot % BLOCK_SIZE, key, head < KV_HEADS, DIM, BLOCK_SIZE)
    _store_rows(blocks + STRIDE, slot % BLOCK_SIZE, value, head < KV_HEADS, DIM, BLOCK_SIZE)


@triton.jit
def _store_rows(
    blocks: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each head's row goes to the same token of that head's block."""
    columns = tl.arange(0, rows.shape[1])[None, :]
    if blocks.dtype.element_ty == tl.uint8:
        rows, scales = encode_e4m3(rows)
        tl.store(_scales(blocks, DIM, BLOCK_SIZE) + token, scales[:, None], real)
    tl.store(blocks + token * DIM + columns, rows, real & (columns < DIM))


@triton.jit
def load_block(
    block: tl.tensor, filled: tl.tensor, like: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Its keys or values, with the type and columns of `like`. Tokens not `filled` may hold NaN,
    and are read as zeros."""
    tokens, columns = tl.arange(0, filled.shape[0]), tl.arange(0, like.shape[1])[None, :]
    rows = tl.load(block + (tokens[:, None] * DIM + columns), filled[:, None] & (columns < DIM), 0)
    if block.dtype.element_ty == tl.uint8:
        scales = tl.load(_scales(block, DIM, filled.shape[0]) + tokens, filled, 0.0)
        rows = (decode_e4m3(rows) * scales[:, None]).to(like.dtype)
    return rows


@triton.jit
def _scales(block: tl.tensor, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return (block + BLOCK_SIZE * DIM).to(tl.pointer_type(tl.float32), bitcast=True)
