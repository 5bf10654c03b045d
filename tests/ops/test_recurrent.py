"""The recurrent operations of every back end, against transformers' own functions."""

import pytest
import torch
from torch.nn import functional

from latentgate_models.ops import Span, StateSlots
from latentgate_models.ops.recurrent import GatedNorm, TimeSteps, scan_state_shape
from tests.ops import backends
from tests.ops.cases import assert_close, poisoned, put, randn, reference

LENGTH = 37  # past one run of the CPU's scan, and two tiles of the GPU's convolution


@pytest.fixture(params=["reference", "cpu", *backends.CUDA])
def ops(request):
    torch.manual_seed(0)
    return reference if request.param == "reference" else backends.make(request.param)


def in_chunks(ops, operation, state_shape, inputs, out_shape, cuts):
    """Two sequences, as [2, LENGTH, ...]. The first keeps to slot 0. The second goes one token too
    far each time, as with a wrong draft, and resumes from the state saved before that."""
    states = ops.recurrent_states(1, 4, state_shape)[0].fill_(torch.nan)
    out, sources = poisoned(ops, 2, LENGTH, *out_shape), (-1, -1)
    for i, (start, end) in enumerate(zip([0, *cuts], [*cuts, LENGTH], strict=True)):
        count, slot = end - start, 1 + i % 2
        saves = ((count, 0),), ((count, slot), (count + 1, 3))
        spans = [
            Span([0] * own[-1][0], start, [0] * 3, 0, state=StateSlots(source, own))
            for source, own in zip(sources, saves, strict=True)
        ]
        rows = [torch.cat([*x[:, start:end], x[0, :1]]).to(ops.device) for x in inputs]
        result = poisoned(ops, 2 * count + 1, *out_shape)
        operation(*rows, states, ops.batch(spans).states, result)
        out[:, start:end], sources = result[:-1].unflatten(0, (2, count)), (0, slot)
    return out


def check(ops, operation, state_shape, inputs, expected):
    cut = in_chunks(ops, operation, state_shape, inputs, expected.shape[2:], [1, 3, 4])
    assert_close(cut, expected)
    if hasattr(ops, "_pool"):  # the CPU's bits do not depend on the cuts
        assert torch.equal(cut, in_chunks(ops, operation, state_shape, inputs, cut.shape[2:], []))


@pytest.mark.parametrize(("taps", "channels", "silu"), [(4, 1030, True), (3, 20, False)])
def test_causal_conv(ops, taps, channels, silu):
    from transformers.models.lfm2.modeling_lfm2 import causal_conv1d_fn

    channels = channels if hasattr(ops, "_pool") else channels % 96  # the interpreter is slow
    x, weight, bias = randn(2, LENGTH, channels, ops=ops), randn(taps, channels), randn(channels)
    expected = causal_conv1d_fn(x.mT, weight.T, bias, "silu" if silu else None).mT

    def conv(x, *rest):
        ops.causal_conv(put(ops, x), weight.to(ops.device), bias.to(ops.device), silu, *rest)

    check(ops, conv, (taps - 1, channels), [x], expected)


def gates(ops, dt, steps, beta):
    log_decay, gain = (torch.full(dt.shape, torch.nan, device=ops.device) for _ in range(2))
    steps = steps._replace(rate=steps.rate.to(ops.device), bias=steps.bias.to(ops.device))
    ops.scan_gates(put(ops, dt), steps, None if beta is None else put(ops, beta), log_decay, gain)
    return log_decay[..., None], gain


def test_gated_delta_rule(ops):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k, v = (randn(2, LENGTH, *shape, ops=ops) for shape in [(1, 20), (1, 20), (2, 70)])
    dt, beta = randn(2, 2, LENGTH, 2, ops=ops)
    steps = TimeSteps(torch.tensor([-0.05, -3.0]), randn(2))
    g = steps.rate * functional.softplus(dt + steps.bias)
    expected, _ = torch_chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True
    )

    def scan(q, k, v, dt, beta, *rest):
        ops.scan(*(put(ops, x) for x in (q, k, v)), *gates(ops, dt, steps, beta), True, None, *rest)

    check(ops, scan, scan_state_shape(2, 20, 70), [q, k, v, dt, beta], expected)


def test_delta_rule_with_a_decay_for_each_key(ops):
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

    q, k, v = randn(3, 2, LENGTH, 1, 24, ops=ops)
    g, beta = -torch.rand(2, LENGTH, 1, 24), torch.rand(2, LENGTH, 1)
    expected, _ = recurrent_kimi_delta_attention(q, k, v, g, beta, None, False, True)

    def scan(q, k, v, g, beta, *rest):
        ops.scan(*(put(ops, x) for x in (q, k, v)), g, beta, True, None, *rest)

    check(ops, scan, scan_state_shape(1, 24, 24), [q, k, v, g, beta], expected)


def test_mamba2_scan(ops):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    c, b = randn(2, 2, LENGTH, 2, 8, ops=ops)
    x, dt = randn(2, LENGTH, 4, 12, ops=ops), randn(2, LENGTH, 4, ops=ops)
    steps, skip = TimeSteps(-torch.rand(4), randn(4), 0.2, 1.0), randn(4)
    options = {"dt_bias": steps.bias, "dt_softplus": True, "dt_limit": steps[2:]}
    expected = mamba2_chunk_scan(x, dt, steps.rate, b, c, chunk_size=16, D=skip, **options)

    def scan(c, b, x, dt, *rest):
        ops.scan(
            *(put(ops, y) for y in (c, b, x)),
            *gates(ops, dt, steps, None),
            False,
            skip.to(ops.device),
            *rest,
        )

    check(ops, scan, scan_state_shape(4, 8, 12), [c, b, x, dt], expected.view(x.shape))


@pytest.mark.parametrize(("silu", "gate_first"), [(True, False), (False, False), (True, True)])
def test_gated_norm(ops, silu, gate_first):
    (x, gate), weight = randn(2, 3, 2, 20, ops=ops), randn(2, 20, ops=ops)
    out, factor = poisoned(ops, *x.shape), functional.silu(gate) if silu else gate.sigmoid()
    config = GatedNorm(put(ops, weight), 1e-3, silu, gate_first)
    ops.gated_norm(put(ops, x), put(ops, gate), config, out)
    normed = functional.rms_norm(x * factor if gate_first else x, [20], eps=1e-3) * weight
    assert_close(out, normed if gate_first else normed * factor)
