"""What the Numba kernels promise beyond the reference's results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.vector import LANES
from tests.ops.cases import ATTENTIONS, CUTS, attend, check_linear, linear, mix, mixture, qkv

cpu = CpuOps(threads=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 70), st.booleans())
def test_linear_of_any_size(dtype, rows, columns, depth, add):
    check_linear(cpu, dtype, rows, columns, depth, add)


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
    ops, weight = CpuOps(threads=2, quantize="int8"), torch.randn(70, 24) * torch.rand(70, 1)
    half_step = weight.abs().amax(1, keepdim=True) / 254 + 1e-6
    assert ((linear(ops, torch.eye(24), weight).T - weight).abs() <= half_step).all()
    assert ((ops.embed(list(range(70)), ops.pack(weight)) - weight).abs() <= half_step).all()


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "how"), ATTENTIONS)
def test_attention_ignores_chunking(heads, kv_heads, head_dim, how):
    inputs = qkv(600, heads, kv_heads, head_dim)
    assert torch.equal(attend(cpu, *inputs, how, CUTS), attend(cpu, *inputs, how, []))


@pytest.mark.parametrize("normalize", [True, False])
def test_experts_ignore_their_batch(normalize):
    x, start, weights = mixture(300)
    together = mix(cpu, x, start, weights, normalize)
    assert torch.equal(together[9:10], mix(cpu, x[9:10], start[9:10], weights, normalize))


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
    chosen = "(dtype0 or attention or test_sampling or rowwise) and not (narrower or interpreted)"
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", chosen]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
