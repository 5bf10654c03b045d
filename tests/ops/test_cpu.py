"""The Numba kernels against the reference back end."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.ops import Attention, Draw, Edits, Experts, Span
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.vector import LANES
from latentgate_models.ops.reference import ReferenceOps

cpu, reference = CpuOps(threads=2), ReferenceOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both(run, **tolerance):
    ours = run(cpu)
    torch.testing.assert_close(ours, run(reference), **({"atol": 2e-5, "rtol": 2e-5} | tolerance))
    return ours


def linear(ops, x, weight, bias=None, start=None):
    out = torch.full((len(x), len(weight)), torch.nan) if start is None else start.clone()
    ops.linear(x, ops.pack(weight, bias), out, add=start is not None)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 70), st.booleans())
def test_linear_of_any_size(dtype, rows, columns, depth, add):
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth).to(dtype)
    bias, start = torch.randn(columns), torch.randn(rows, columns) if add else None
    both(lambda ops: linear(ops, x, weight, bias, start))


def test_a_row_has_the_same_bits_in_any_batch():
    x, weight = torch.randn(200, 96), torch.randn(1100, 96).bfloat16()
    together = linear(cpu, x, weight)
    for count in range(1, 20):
        assert torch.equal(linear(cpu, x[7 : 7 + count], weight), together[7 : 7 + count])


def test_weights_keep_their_precision_and_serve_as_an_embedding():
    weight = torch.randn(70, 24).bfloat16()
    packed = cpu.pack(weight)
    assert packed.panels.dtype == torch.bfloat16
    assert torch.equal(cpu.embed([69, 0, 33], packed), weight[[69, 0, 33]].float())


def test_int8_weights_are_within_half_a_step():
    ops, weight = CpuOps(threads=2, int8=True), torch.randn(70, 24) * torch.rand(70, 1)
    half_step = weight.abs().amax(1, keepdim=True) / 254 + 1e-6
    assert ((linear(ops, torch.eye(24), weight).T - weight).abs() <= half_step).all()
    assert ((ops.embed(list(range(70)), ops.pack(weight)) - weight).abs() <= half_step).all()


@pytest.mark.parametrize("width", [6, 64, 100])
def test_rowwise_operations(width):
    x, weight = torch.randn(5, 3, width) * 30, torch.randn(width)
    turns = torch.randn(40, 2, width // 2)

    def run(ops):
        normed, gated, taken = (
            torch.empty_like(x),
            torch.empty(5, width // 2),
            torch.empty(2, width),
        )
        batch = ops.batch([Span([0] * 3, 7, [0], 1), Span([0] * 2, 0, [1], 1)])
        ops.norm(x, weight, 1e-5, normed)
        ops.rotary(normed[:, :2], turns, batch)
        ops.swiglu(x[:, 1], gated)
        ops.take(x[:, 2], batch.outputs, taken)
        return normed, gated, taken

    both(run)


def attend(ops, q, k, v, how, cuts):
    """Two sequences share the rows; each is fed in the chunks that `cuts` gives."""
    length, out = len(q) // 2, torch.empty_like(q)
    count = math.ceil(length / ops.page_size)
    pages = ops.pages(1, 2 * count, *k.shape[1:])[0].fill_(torch.nan)
    tables = np.random.default_rng(0).permutation(2 * count).reshape(2, -1).tolist()
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        rows = [*range(start, end), *range(length + start, length + end)]
        batch = ops.batch([Span([0] * (end - start), start, table, 0) for table in tables])
        result = torch.empty_like(q[rows])
        ops.attention(q[rows], k[rows], v[rows], pages, batch, how, result)
        out[rows] = result
    return out


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "how"),
    [
        (9, 3, 64, Attention(0.125)),
        (2, 2, 20, Attention(1.0, window=37)),
        (4, 1, 80, Attention(0.3, window=270, soft_cap=5.0)),
        (4, 2, 16, Attention(0.25, sinks=torch.tensor([-1.0, 0, 2, 30]))),
    ],
)
def test_attention_is_right_and_ignores_chunking(heads, kv_heads, head_dim, how):
    q, k, v = (torch.randn(2 * 600, n, head_dim) for n in (heads, kv_heads, kv_heads))
    whole = both(lambda ops: attend(ops, q, k, v, how, []))
    assert torch.equal(attend(cpu, q, k, v, how, [1, 2, 45, 255, 256, 257, 530, 599]), whole)


@pytest.mark.parametrize("normalize", [True, False])
def test_experts_are_right_and_ignore_their_batch(normalize):
    x, start = torch.randn(300, 24), torch.randn(300, 24)
    weights = torch.randn(5, 24), torch.randn(5, 40, 24) / 5, torch.randn(5, 24, 20) / 5

    def run(ops, rows=slice(None)):
        out = start[rows].clone()
        ops.experts(x[rows], Experts(*map(ops.pack, weights), 5, 3, normalize), out)
        return out

    assert torch.equal(both(run)[9:10], run(cpu, slice(9, 10)))


@settings(max_examples=150)
@given(
    st.sampled_from([5, 1000, 3001]),
    st.sampled_from([0, 1e-3, 0.7, 2]),
    st.sampled_from([0, 1, 3, 50, 5000]),
    st.sampled_from([0, 0.5, 0.9, 1]),
    st.sampled_from([0, 0, 0.05, 1]),
    st.booleans(),
    st.booleans(),
)
def test_sampling(size, temperature, top_k, top_p, min_p, edited, masked):
    rng = np.random.default_rng(size + top_k)
    logits = torch.from_numpy(rng.normal(0, 3, (2, size)).astype(np.float32))
    tokens = rng.permutation(size)[:4].astype(np.int32)
    edits = Edits(tokens, np.float32([1, 2, 0.5, 1]), np.float32([8, 0, 1, -np.inf]))
    allowed = rng.integers(-(2**31), 2**31, math.ceil(size / 32), np.int32) | 3
    draws = [
        Draw(
            i % 2,
            u,
            temperature,
            top_k,
            top_p,
            min_p,
            edits if edited and i else None,
            allowed if masked and i != 1 else None,
        )
        for i, u in enumerate(rng.random(6).astype(np.float32).tolist())
    ]
    before = logits.clone()
    assert cpu.sample(logits, draws) == reference.sample(logits, draws)
    assert torch.equal(logits, before)


@pytest.mark.parametrize("ops", [cpu, reference])
def test_sampled_tokens_follow_the_distribution(ops):
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    tokens = ops.sample(logits, [Draw(0, (i + 0.5) / 700, 1.0, top_p=0.6) for i in range(700)])
    assert np.bincount(tokens).tolist() == [0, 0, 300, 400]


@pytest.mark.parametrize("ops", [cpu, reference])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_no_token(ops, temperature):
    logits = torch.tensor([[0, torch.nan], [-torch.inf] * 2, [0, torch.inf], [-torch.inf, 0]])
    assert ops.sample(logits, [Draw(row, 0.5, temperature) for row in range(4)]) == [-1, -1, -1, 1]


@pytest.mark.parametrize("top", [0, 5])
def test_scores(top):
    logits = torch.randn(3, 1001) * 4
    both(lambda ops: ops.score(logits, [2, 0], [1000, 3], top))


def test_a_replay_reads_new_values_without_running_python():
    x, out, weight, calls = torch.ones(1, 4), torch.empty(1, 2), cpu.pack(torch.ones(2, 4)), []
    for value in (1, 2):
        x.fill_(value)
        cpu.replay("key", lambda: calls.append(cpu.linear(x, weight, out)))
        assert out.tolist() == [[4 * value] * 2]
    assert len(calls) == 1


@pytest.mark.skipif(LANES < 16, reason="this CPU's own kernels are the narrow ones")
def test_narrower_vectors():
    features = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt,+64bit"
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    chosen = "(dtype0 or attention or test_sampling or rowwise) and not narrower"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
