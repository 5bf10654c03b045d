"""The KV cache's memory, in float32, `PAIRS` of bfloat16 or `INT_PAIRS`.

A block holds PANEL tokens of one head: lines of keys, then as many lines of values. The keys are
one panel [head_dim, PANEL], and the values panels [PANEL tokens, PANEL of head_dim]. With pairs,
each line stands for two. In `INT_PAIRS` the keys are laid out as `int16` weights are, and a last
line holds each token's scale for its values.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentgate_models.ops.cpu.packing import INT_PAIRS, PAIRS
from latentgate_models.ops.cpu.quantized.int16 import block_shape
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.cpu.tile import PANEL


class CacheViews(NamedTuple):
    """Each starts with [blocks, kv_heads]."""

    keys: np.ndarray  # [lines, PANEL], or in `INT_PAIRS` [blocks of depth, words, PANEL]
    values: np.ndarray  # [panels, lines, PANEL]
    value_scales: np.ndarray  # [PANEL]; only in `INT_PAIRS` are they read


def allocate(dtype: torch.dtype, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
    width = math.ceil(head_dim / PANEL) * PANEL
    lines = {PAIRS: width // 2, INT_PAIRS: math.prod(block_shape(head_dim))}.get(dtype, width)
    blocks = Arena().zeros((layers, count, kv_heads, 2, lines, PANEL), dtype)
    return blocks.zero_()  # taking the memory now keeps page faults out of the first prompts


def views(layer: Tensor, key_dim: int, value_dim: int) -> CacheViews:
    """They are checked here, since kernels check no bounds."""
    cache, per_word = layer.numpy(), 1 if layer.dtype == torch.float32 else 2
    shapes = [
        block_shape(key_dim) if layer.dtype == INT_PAIRS else (math.ceil(key_dim / per_word),),
        (math.ceil(value_dim / PANEL), PANEL // per_word),
    ]
    keys, values = (
        cache[:, :, half, : math.prod(shape)].reshape(*cache.shape[:2], *shape, PANEL)
        for half, shape in enumerate(shapes)
    )
    return CacheViews(keys, values, cache[:, :, 1, -1].view(np.float32))
