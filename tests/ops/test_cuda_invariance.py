"""The batch-invariant kernels: right, and the same bits whatever else is in the batch.

The interpreter shows that the order of the sums is the same. Only a card can show that its tensor
cores keep to it.
"""

from dataclasses import replace

import pytest
import torch

from latentgate_models.contract import LoadError
from latentgate_models.ops import Attention, Span
from tests.ops import backends
from tests.ops.cases import assert_close, linear, moe, moe_inputs, poisoned, put, randn, reference
from tests.ops.quantized import random_weight


@pytest.fixture(params=backends.CUDA)
def name(request, monkeypatch):
    backends.add_in_order(monkeypatch)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(name):
    ops = backends.make(name)
    ops.batch([Span([0], 0, [0], 1), Span([0], 0, [1], 1, invariant=True)])
    return ops


@pytest.mark.parametrize("format", [None, pytest.param("Q4_K", marks=pytest.mark.slow)])
def test_a_rows_product(ops, format):
    weight = random_weight(format, 70, 2048) if format else randn(70, 2048, ops=ops) / 64
    x, start, bias = randn(130, 2048, ops=ops), randn(130, 70, ops=ops), randn(70, ops=ops)
    together = linear(ops, x, weight, bias, start)
    assert_close(together, linear(reference, x, weight, bias, start))
    for rows in slice(129, 130), slice(3, 50):
        assert torch.equal(linear(ops, x[rows], weight, bias, start[rows]), together[rows])


def test_a_rows_experts(ops):
    x, start, weights = moe_inputs(40, width=72)
    together = moe(ops, x, start, weights, True)
    assert_close(together, moe(reference, x, start, weights, True))
    assert torch.equal(moe(ops, x[7:8], start[7:8], weights, True), together[7:8])


@pytest.mark.parametrize(
    ("config", "fp8_cache", "head_dim"),
    [
        (Attention(0.25, soft_cap=5.0, sinks=torch.tensor([-1.0, 3])), False, 16),
        pytest.param(Attention(0.1, window=40), False, 130, marks=pytest.mark.slow),
        pytest.param(Attention(0.25, window=200, chunked=True), True, 16, marks=pytest.mark.slow),
    ],
)
def test_a_tokens_attention_in_prefill_and_decode(name, config, fp8_cache, head_dim):
    ops, length = backends.make(name, fp8_cache=fp8_cache), 5000 if name == "gpu" else 330
    q, k, v = (randn(length, heads, head_dim, ops=ops) for heads in (2, 1, 1))

    def attend(ops, *chunks):
        sinks = None if config.sinks is None else put(ops, config.sinks)
        table, out = list(range(length // ops.block_size + 1)), poisoned(ops, *q.shape)
        cache = ops.kv_cache(1, len(table), 1, head_dim)[0]
        for start, end in zip([0, *chunks], [*chunks, length], strict=True):
            batch = ops.batch([Span([0] * (end - start), start, table, 0, invariant=True)])
            own = (put(ops, each[start:end]) for each in (q, k, v))
            ops.attention(*own, cache, batch, replace(config, sinks=sinks), out[start:end])
        return out

    whole = attend(ops)
    if not fp8_cache:
        assert_close(whole, attend(reference))
    # One token has its keys split among programs. Under the interpreter, six have not.
    assert torch.equal(attend(ops, 200, 257, 258, length - 7, length - 1), whole)


@pytest.mark.slow
def test_the_self_check_passes_in_silence(name, caplog):
    ops = backends.make(name, checked=True, quantize="int4", fp8_cache=True)
    for weight in random_weight("desc_act", 2, 70, 256), torch.randn(1, 256):
        ops.pack(weight)
    assert len(ops._checked) == 2 and not caplog.records


def test_the_self_check_names_what_is_wrong_in_one_line(name, monkeypatch):
    backends.make(name)
    from latentgate_models.ops.cuda import rowwise, self_check
    from latentgate_models.ops.cuda.matmul import packing

    monkeypatch.setattr(self_check, "CASES", {"SwiGLU": self_check._rowwise})
    ops = backends.make(name, checked=True, invariant_kernels=False)
    in_bytes = packing._in_bytes
    monkeypatch.setattr(packing, "_in_bytes", lambda codes, bits: in_bytes(codes.flip(-1), bits))
    with pytest.raises(LoadError, match=r"^the matmul of 4-bit \[8, 128\] failed .* off the ref"):
        ops.pack(random_weight("AWQ", 8, 128))
    monkeypatch.setattr(rowwise, "swiglu", lambda _, out: out.fill_(torch.nan))
    with pytest.raises(LoadError, match=r"^SwiGLU failed its check on .* with torch .*nan%.*cpu$"):
        backends.make(name, checked=True)
