"""Every back end against the reference."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from latentgate_models.ops import Attention, LogitPenalties, SamplingRow, Span
from tests.ops import backends
from tests.ops.cases import (
    ATTENTIONS,
    CUTS,
    assert_close,
    attend,
    both,
    check_linear,
    moe,
    moe_inputs,
    poisoned,
    put,
    qkv,
    randn,
    reference,
)

LAST = 1 - 2**-24  # the largest noise


@pytest.fixture(scope="module", params=["cpu", *backends.CUDA])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def ops(name):
    return backends.make(name)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("add", "biased"), list(product([False, True], repeat=2)))
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_linear(ops, rows, add, biased):
    check_linear(ops, torch.bfloat16, rows, 100, 70, add, biased)


def test_embedding(ops):
    table = randn(70, 1100, ops=ops)
    assert torch.equal(ops.embed([69, 0, 33], ops.pack(table)).float().cpu(), table[[69, 0, 33]])


@pytest.mark.parametrize("width", [6, 64, 100, 2100])
def test_rowwise_operations(ops, width):
    inputs, weight = randn(5, 3, width, ops=ops) * 32, torch.randn(width)
    rope_table = torch.randn(40, 2, width // 2)

    def run(ops):
        x, normed = put(ops, inputs), poisoned(ops, *inputs.shape)
        gated, taken = poisoned(ops, 5, width // 2), poisoned(ops, 2, width)
        batch = ops.batch([Span([0] * 3, 7, [0], 1), Span([0] * 2, 0, [1], 1)])
        ops.norm(x, weight.to(ops.device), 1e-5, normed)
        ops.rotary(normed[:, :2], rope_table.to(ops.device), batch)
        ops.swiglu(x[:, 1], gated)
        ops.take(x[:, 2], batch.outputs, taken)
        return normed, gated, taken

    for ours, expected in zip(run(ops), run(reference), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "config"), ATTENTIONS)
def test_attention(ops, name, heads, kv_heads, head_dim, config):
    # The interpreter takes milliseconds for each token and head.
    length, cuts = (600, CUTS) if name != "interpreted" else (135, [1, 65, 133])
    if name == "interpreted" and config.window:
        config = replace(config, window=min(config.window, 66))
    inputs = qkv(length, heads, kv_heads, head_dim, ops)
    both(ops, lambda each: attend(each, *inputs, config, cuts if each is ops else []))


@pytest.mark.parametrize("window", [None, 20])
def test_attention_that_sees_ahead_to_the_end_of_an_image(ops, name, window):
    edge = 64 if name == "interpreted" else 256  # of a tile of keys
    horizons, config = torch.arange(edge + 70, dtype=torch.int32), Attention(0.3, window)
    horizons[3:9], horizons[edge - 30 : edge + 40] = 8, edge + 39
    inputs = qkv(len(horizons), 2, 1, 16, ops)
    both(ops, lambda each: attend(each, *inputs, config, [2, 10] if each is ops else [], horizons))


@pytest.mark.parametrize(("rows", "normalize"), [(1, True), (20, False), (350, True)])
def test_experts(ops, name, rows, normalize):
    inputs = moe_inputs(min(rows, 120) if name == "interpreted" else rows, width=72)
    both(ops, lambda ops: moe(ops, *inputs, normalize))


@pytest.mark.parametrize("size", [5, 1000, 9001])
@pytest.mark.parametrize("plain", [True, False])
def test_sampling(ops, name, size, plain):
    rng = np.random.default_rng(size)
    logits = randn(2, size, ops=ops).mul(3).to(ops.dtype).float()
    tokens = rng.permutation(size)[:4].astype(np.int32)
    penalties = LogitPenalties(tokens, np.float32([1, 2, 0.5, 1]), np.float32([8, 0, 1, -np.inf]))
    allowed = rng.integers(-(2**31), 2**31, math.ceil(size / 32), np.int32) | 3
    settings = product(
        [0, 1e-3, 0.7, 2],
        [0, 1, 3, 50, 50_000],
        [0, 0.5, 0.9, 1],
        [0, 0, 0.05, 1],
        [None] if plain else [None, penalties],
        [None] if plain else [None, allowed],
    )
    rows = [
        SamplingRow(i % 2, rng.integers(2**24) / 2**24, *each) for i, each in enumerate(settings)
    ]
    rows = [rows[i] for i in rng.permutation(len(rows))[: 12 if name == "interpreted" else 300]]
    given = put(ops, logits)
    # A GPU's exponential is approximate, so the border between two tokens may move a little.
    slack = 2e-6 if name == "gpu" else 0
    lowest, highest = (
        reference.sample(
            logits, [d._replace(uniform=min(max(d.uniform + by, 0), LAST)) for d in rows]
        )
        for by in (-slack, slack)
    )
    ours = ops.sample(given, rows)
    assert ours == np.clip(ours, lowest, highest).tolist()
    assert torch.equal(given.float().cpu(), logits)


def test_sampled_tokens_follow_the_distribution(ops):
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    rows = [SamplingRow(0, (i + 0.5) / 21, 1.0, top_p=0.6) for i in range(21)]
    for each in ops, reference:
        assert np.bincount(each.sample(put(each, logits), rows)).tolist() == [0, 0, 9, 12]


def test_the_ends_of_the_noise_take_the_outermost_tokens_with_mass(ops):
    logits = torch.full((1, 20_000), -torch.inf)
    logits[0, [9000, 9005, 17_000]] = 0
    rows = [SamplingRow(0, uniform, 1.0) for uniform in (0, 0.5, LAST)]
    assert ops.sample(put(ops, logits), rows) == [9000, 9005, 17_000]


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_no_token(ops, temperature):
    logits = torch.tensor([[0, torch.nan], [-torch.inf] * 2, [0, torch.inf], [-torch.inf, 0]])
    rows = [SamplingRow(row, 0.5, temperature) for row in range(4)]
    for each in ops, reference:
        assert each.sample(put(each, logits), rows) == [-1, -1, -1, 1]


@pytest.mark.parametrize("top", [0, 5])
def test_logprobs(ops, top):
    logits = (randn(3, 1001, ops=ops) * 4).clamp(max=8)
    logits[:, 100:105] = 9 + torch.arange(5)  # the best do not tie, even in bf16
    rows, tokens = [2, 0] * 150, [1000, 3] * 150
    # From the definition, since the CUDA back end inherits the reference's code.
    mass = np.exp(logits.double().numpy())
    exact = np.log(mass / mass.sum(1, keepdims=True)).tolist()
    expected = [
        (exact[row][token], [(best, exact[row][best]) for best in range(104, 104 - top, -1)])
        for row, token in zip(rows, tokens, strict=True)
    ]
    for each in ops, reference:
        ours = each.logprobs(put(each, logits), rows, tokens, top)
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=2e-5)
