"""Runs one operation on any back end. Inputs and results are float32 tensors on the CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from latentgate_models.ops import Attention, Experts, Span
from latentgate_models.ops.cpu.quantized.int16 import HAS_INT16
from latentgate_models.ops.cpu.vector import HAS_BF16
from latentgate_models.ops.reference import ReferenceOps

reference = ReferenceOps()

NEEDS_BF16 = pytest.mark.skipif(not HAS_BF16, reason="needs a CPU with AVX-512 BF16")
NEEDS_INT16 = pytest.mark.skipif(not HAS_INT16, reason="needs an x86 CPU with AVX2")
CPU_MODES = ["none", pytest.param("bf16", marks=NEEDS_BF16)]

ATTENTIONS = [
    (9, 3, 64, Attention(0.125)),
    (2, 2, 20, Attention(1.0, window=37)),
    (4, 1, 80, Attention(0.3, window=270, soft_cap=5.0)),
    (2, 1, 16, Attention(0.5, window=100, chunked=True)),
    (4, 2, 16, Attention(0.25, sinks=torch.tensor([-1.0, 0, 2, 30]))),
]
CUTS = [1, 2, 45, 255, 256, 257, 530, 599]


def randn(*shape, ops=reference):
    """Values that `ops` holds exactly."""
    return torch.randn(shape).to(ops.dtype).float()


def put(ops, tensor):
    return tensor.to(ops.device, ops.dtype, copy=True)


def poisoned(ops, *shape):
    return put(ops, torch.full(shape, torch.nan))


def both(ops, run):
    assert_close(run(ops), run(reference))


def assert_close(ours, expected):
    if ours.dtype == torch.float32:
        torch.testing.assert_close(ours.cpu(), expected, atol=2e-5, rtol=2e-5)
    else:  # each row, to a few roundings of bf16
        assert ((ours.cpu() - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


def linear(ops, x, weight, bias=None, start=None):
    out = poisoned(ops, len(x), weight.shape[0]) if start is None else put(ops, start)
    ops.linear(put(ops, x), ops.pack(weight, bias), out, add=start is not None)
    return out


def check_linear(ops, dtype, rows, columns, depth, add, biased=True):
    x, weight = randn(rows, depth, ops=ops), torch.randn(columns, depth).to(dtype)
    bias, start = randn(columns) if biased else None, randn(rows, columns) if add else None
    both(ops, lambda ops: linear(ops, x, weight, bias, start))


def qkv(length, heads, kv_heads, head_dim, ops=reference):
    return [randn(2 * length, n, head_dim, ops=ops) for n in (heads, kv_heads, kv_heads)]


def attend(ops, q, k, v, config, cuts, horizons=None):
    """Two sequences share the rows; each is fed in the chunks that `cuts` gives."""
    length, out = len(q) // 2, poisoned(ops, *q.shape)
    config = config if config.sinks is None else replace(config, sinks=put(ops, config.sinks))
    count = math.ceil(length / ops.block_size)
    kv_cache = ops.kv_cache(1, 2 * count, *k.shape[1:])[0]
    # NaN in every type of float. FP8 codes are never that, so they get their largest value.
    kv_cache.view(torch.uint8).fill_(126 if kv_cache.dtype == torch.uint8 else 255)
    tables = np.random.default_rng(0).permutation(2 * count).reshape(2, -1).tolist()
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        rows = [*range(start, end), *range(length + start, length + end)]
        batch = ops.batch([Span([0] * (end - start), start, table, 0) for table in tables])
        result = poisoned(ops, *q[rows].shape)
        if horizons is not None:
            config = replace(config, horizons=horizons[start:end].repeat(2).to(ops.device))
        ops.attention(
            *(put(ops, each[rows]) for each in (q, k, v)), kv_cache, batch, config, result
        )
        out[rows] = result
    return out


def moe_inputs(rows, width=24):
    """Inputs, what they are added to, and five experts. The router's scores are whole numbers
    plus a fraction for each expert, so they are exact in bf16 and never tie."""
    x, router = torch.randint(-1, 2, (rows, width)).float(), torch.randint(-1, 2, (5, width)) * 1.0
    x[:, 0], router[:, 0] = 1, torch.arange(5) / 8
    weights = router, randn(5, 40, width) / 5, randn(5, width, 20) / 5
    return x, randn(rows, width), weights


def moe(ops, x, start, weights, normalize):
    out = put(ops, start)
    ops.experts(put(ops, x), Experts(*map(ops.pack, weights), 5, 3, normalize), out)
    return out
