"""What the Numba kernels promise beyond the reference's results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.contract import LoadError
from latentgate_models.ops import Span
from latentgate_models.ops.cpu import backend
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.vector import LANES
from tests.ops.cases import (
    ATTENTIONS,
    CPU_MODES,
    CUTS,
    NEEDS_BF16,
    NEEDS_INT16,
    attend,
    check_linear,
    linear,
    moe,
    moe_inputs,
    qkv,
    reference,
)

cpu = CpuOps(threads=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_int16_cache():
    own = CpuOps(2, "auto")
    own.pack(torch.ones(1, 1).half())
    return own


@pytest.fixture(params=[*CPU_MODES, pytest.param("int16", marks=NEEDS_INT16)])
def ops(request):
    return with_int16_cache() if request.param == "int16" else CpuOps(2, request.param)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 70), st.booleans())
def test_linear_of_any_size(dtype, rows, columns, depth, add):
    check_linear(cpu, dtype, rows, columns, depth, add)


@pytest.mark.parametrize("depth", [96, 576])
def test_a_row_has_the_same_bits_in_any_batch(ops, depth):
    x, weight = torch.randn(200, depth), torch.randn(1100, depth).bfloat16()
    together = linear(ops, x, weight)
    for count in range(1, 20):
        assert torch.equal(linear(ops, x[7 : 7 + count], weight), together[7 : 7 + count])


@pytest.mark.parametrize("depth", [24, 576])
def test_weights_keep_their_precision_and_serve_as_an_embedding(depth):
    weight = torch.randn(70, depth).bfloat16()
    packed = cpu.pack(weight)
    assert packed.parts[0].weights.dtype == torch.bfloat16
    assert torch.equal(cpu.embed([69, 0, 33], packed), weight[[69, 0, 33]].float())


@NEEDS_BF16
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 70))
def test_bf16_rounds_both_factors_and_nothing_else(rows, columns, depth):
    ops, x, weight = CpuOps(2, "bf16"), torch.randn(rows, depth), torch.randn(columns, depth)
    rest = torch.randn(columns), torch.randn(rows, columns)
    expected = linear(reference, x.bfloat16(), weight.bfloat16(), *rest)
    torch.testing.assert_close(linear(ops, x, weight, *rest), expected, atol=2e-5, rtol=2e-5)
    assert torch.equal(ops.embed([columns - 1], ops.pack(weight)), weight[-1:].bfloat16().float())


@NEEDS_BF16
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "config"), ATTENTIONS)
def test_bf16_attention_is_close_in_half_the_memory(heads, kv_heads, head_dim, config):
    ops, inputs = CpuOps(2, "bf16"), qkv(600, heads, kv_heads, head_dim)
    ours, expected = attend(ops, *inputs, config, CUTS), attend(reference, *inputs, config, [])
    assert ((ours - expected).norm(dim=(1, 2)) <= 0.03 * expected.norm(dim=(1, 2))).all()
    assert 2 * ops.kv_cache(1, 1, 1, head_dim).nbytes == cpu.kv_cache(1, 1, 1, head_dim).nbytes


@NEEDS_INT16
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "config"), ATTENTIONS)
def test_int16_attention_is_closer_than_bfloat16_inputs(heads, kv_heads, head_dim, config):
    ops, (q, k, v) = with_int16_cache(), qkv(600, heads, kv_heads, head_dim)
    v *= torch.randn(len(v), 1, 1).exp()
    expected = attend(reference, q, k, v, config, [])
    rough = attend(reference, *(x.bfloat16().float() for x in (q, k, v)), config, []) - expected
    assert (attend(ops, q, k, v, config, CUTS) - expected).norm() < rough.norm() / 3
    assert ops.kv_cache(1, 1, 1, 64).nbytes < 0.54 * cpu.kv_cache(1, 1, 1, 64).nbytes


@NEEDS_INT16
def test_int16_attention_holds_the_largest_sums_and_keeps_nan():
    q, k, v = torch.zeros(1200, 1, 64), torch.ones(1200, 1, 64), torch.full((1200, 1, 64), -3.0)
    v[500, 0, 7] = torch.nan
    out = attend(with_int16_cache(), q, k, v, ATTENTIONS[0][3], [])
    assert out[500:600].isnan().all()
    out[500:600] = -3
    torch.testing.assert_close(out, torch.full_like(out, -3), rtol=3e-4, atol=0)


def test_bf16_is_refused_without_its_instructions(monkeypatch):
    monkeypatch.setattr(backend, "HAS_BF16", False)
    with pytest.raises(LoadError, match="needs a CPU with AVX-512 BF16"):
        CpuOps(2, "bf16")


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "config"), ATTENTIONS)
def test_attention_ignores_chunking(ops, heads, kv_heads, head_dim, config):
    inputs = qkv(600, heads, kv_heads, head_dim)
    assert torch.equal(attend(ops, *inputs, config, CUTS), attend(ops, *inputs, config, []))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "config"), ATTENTIONS)
def test_attention_is_the_same_when_spans_read_shared_blocks_together(
    ops, heads, kv_heads, head_dim, config
):
    size, shared = ops.block_size, [512, 512, 256, 512, 512, 768, 768, 256, 0]
    starts, counts = [700, 767, 300, 512, 1030, 800, 769, 511, 400], [1, 2, 1, 1, 1, 1, 3, 1, 1]
    each, kv_cache = 1056 // size, ops.kv_cache(1, 10 * 1056 // size, kv_heads, head_dim)[0]

    def run(spans, inputs):
        out = torch.empty_like(inputs[0])
        ops.attention(*inputs, kv_cache, ops.batch(spans), config, out)
        return out

    for i in range(10):
        table = list(range(i * each, (i + 1) * each))
        run([Span([0] * 1056, 0, table, 0)], qkv(528, heads, kv_heads, head_dim))
    spans = [
        Span(
            [0] * count, start, [*range(n // size), *range(i * each + n // size, (i + 1) * each)], 0
        )
        for i, (n, start, count) in enumerate(zip(shared, starts, counts, strict=True), 1)
    ]
    inputs = qkv(sum(counts) // 2, heads, kv_heads, head_dim)
    parts = zip(spans, *(x.split(counts) for x in inputs), strict=True)
    alone = torch.cat([run([span], own) for span, *own in parts])
    assert len(ops.batch(spans).plan.q_tiles) < len(spans)
    assert torch.equal(run(spans, inputs), alone)


@pytest.mark.parametrize("normalize", [True, False])
def test_experts_ignore_their_batch(ops, normalize):
    x, start, weights = moe_inputs(300)
    together = moe(ops, x, start, weights, normalize)
    assert torch.equal(together[9:10], moe(ops, x[9:10], start[9:10], weights, normalize))


def test_a_replay_reads_new_values_without_running_python():
    x, out, weight, calls = torch.ones(1, 4), torch.empty(1, 2), cpu.pack(torch.ones(2, 4)), []
    for value in (1, 2):
        x.fill_(value)
        cpu.replay("key", lambda: calls.append(cpu.linear(x, weight, out)))
        assert out.tolist() == [[4 * value] * 2]
    assert len(calls) == 1


SSE = "+avx,+f16c,+sse4.2,+popcnt,+64bit"
QUANTIZED = "only_rows and (Q4_K or Q8_0 or MXFP4)"
PLAIN = "(dtype0 or attention or test_sampling or rowwise) and not (narrower or interpreted)"


@pytest.mark.parametrize(
    ("lanes", "name", "features", "chosen"),
    [
        (8, "haswell", f"{SSE},+avx2,+fma,+bmi,+bmi2", f"{PLAIN} or {QUANTIZED}"),
        pytest.param(4, "ivybridge", SSE, QUANTIZED, marks=pytest.mark.slow),
    ],
    ids=["8 lanes", "4 lanes"],
)
def test_narrower_vectors(lanes, name, features, chosen):
    if lanes >= LANES:
        pytest.skip("this CPU's own kernels are as narrow")
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", chosen]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
