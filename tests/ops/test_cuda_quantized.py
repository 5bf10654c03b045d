"""The CUDA back end's packed weights and FP8 KV cache, against the same values unpacked."""

import pytest
import torch

from latentgate_models.ops import Attention, ExpertMlps
from latentgate_models.ops.formats import Fused, dequantize
from latentgate_models.ops.rounding import round_weight
from tests.ops import backends
from tests.ops.cases import assert_close, attend, both, linear, put, qkv, randn, reference
from tests.ops.quantized import FORMATS, random_weight


@pytest.fixture(params=backends.CUDA)
def name(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(name):
    return backends.make(name, quantize="bf16")  # which never rounds rows to FP8


def in_fp8(x):
    """Each row of the last axis, rounded by torch."""
    scales = x.abs().amax(-1, keepdim=True) * (1 / 448)
    return (x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_stays_packed_and_multiplies_as_unpacked(ops, format):
    depth = 1024 if format.endswith("_K") else 160  # two segments, or a tile that is not full
    weight, bias = random_weight(format, 70, depth), randn(70, ops=ops)
    for rows in (1, 3) if ops.device.type == "cpu" else (1, 3, 50, 200):
        x, start = randn(rows, depth, ops=ops), randn(rows, 70, ops=ops)
        assert_close(*(linear(each, x, weight, bias, start) for each in (ops, reference)))
    packed = ops.pack(weight)
    assert_close(ops.embed([69, 0], packed), weight.dequantize()[[69, 0]])
    [part] = packed[0].parts
    held = sum(each.nbytes for each in part.tensors[:2] if each is not None)
    assert held == 70 * -(-depth // 128) * 128 * weight.bits / 8


@pytest.mark.parametrize("rows", [1, 50, 140])
def test_columns_of_several_formats(ops, rows):
    parts = (
        random_weight("Q6_K", 40, 256),
        randn(9, 256, ops=ops) / 16,
        random_weight("AWQ", 8, 256),
    )
    x, weight, bias = randn(rows, 256, ops=ops), Fused(parts), randn(57, ops=ops)
    both(ops, lambda each: linear(each, x, weight, bias))
    assert_close(ops.embed([56, 39, 40], ops.pack(weight)), dequantize(weight)[[56, 39, 40]])


@pytest.mark.parametrize(
    ("up", "down"), [("desc_act", "Q8_0"), ("MXFP4", "desc_act"), ("AWQ", None)]
)
@pytest.mark.parametrize("rows", [2, 40])
def test_experts(ops, up, down, rows):
    last = random_weight(down, 3, 160, 32) if down else randn(3, 160, 32, ops=ops) / 8
    weights = random_weight(up, 3, 64, 160), last
    biases, x = (randn(3, 64, ops=ops), randn(3, 160, ops=ops) / 8), randn(rows, 160, ops=ops)
    chosen, shares = torch.rand(rows, 3).argsort()[:, :2].contiguous(), torch.rand(rows, 2)

    def run(ops):
        mlps, out = ExpertMlps(*map(ops.pack, weights, biases), 3, 64), put(ops, x * 0)
        ops.routed_experts(put(ops, x), chosen.to(ops.device), shares.to(ops.device), mlps, out)
        return out

    both(ops, run)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_quantize_rounds_all_but_exact_weights(name, precision):
    ops, weight = backends.make(name, quantize=precision), torch.randn(4, 96).bfloat16()
    rounded, exact = (ops.pack(weight, exact=each) for each in (False, True))
    assert_close(ops.embed([0, 3], rounded), round_weight(weight, precision).dequantize()[[0, 3]])
    assert rounded[0].parts[0].layout.bits == int(precision[-1])
    assert torch.equal(ops.embed([0, 3], exact).cpu(), weight[[0, 3]])


@pytest.mark.parametrize(("rows", "depth"), [(3, 1024), (140, 160)])
def test_fp8_tensor_cores_take_rows_rounded_as_torch_rounds_them(name, monkeypatch, rows, depth):
    ops = backends.make(name)
    from latentgate_models.ops.cuda.matmul import fp8

    if name == "gpu" and not fp8.HAS_FP8:
        pytest.skip("needs FP8 tensor cores")
    monkeypatch.setattr(fp8, "HAS_FP8", True)
    weight, x = random_weight("FP8", 70, depth), randn(rows, depth, ops=ops)
    x[:, :100] /= 4096  # subnormal codes
    codes, scales = fp8.round_rows(put(ops, x))
    assert torch.equal(codes.float().cpu() * scales.cpu()[:, None], in_fp8(x))
    assert_close(linear(ops, x, weight), linear(reference, in_fp8(x), weight))
    x[0, 5] = torch.nan
    assert linear(ops, x, weight).isnan().all(1).tolist() == [True] + [False] * (rows - 1)


@pytest.mark.parametrize("rows", [2, 3, 140])
@pytest.mark.parametrize("add", [False, True])
def test_fp8_with_a_scale_for_each_column(name, monkeypatch, rows, add):
    """The second part's bias and results start at an odd address."""
    ops = backends.make(name)
    from latentgate_models.ops.cuda.matmul import fp8

    monkeypatch.setattr(fp8, "HAS_FP8", fp8.HAS_FP8 or name == "interpreted")
    weight = Fused((randn(3, 1024, ops=ops) / 32, round_weight(randn(48, 1024) / 32, "fp8")))
    x, bias = randn(rows, 1024, ops=ops), randn(51, ops=ops)
    start = randn(rows, 51, ops=ops) if add else None
    rounded = in_fp8(x) if fp8.HAS_FP8 and rows > 2 else x
    expected = linear(reference, rounded, weight, bias, start)
    assert_close(linear(ops, x, weight, bias, start)[:, 3:], expected[:, 3:])


@pytest.mark.parametrize(
    ("kv_heads", "head_dim"), [pytest.param(3, 20, marks=pytest.mark.slow), (1, 64)]
)
@pytest.mark.parametrize("sinks", [None, torch.tensor([-1.0, 5, 15])])
def test_the_fp8_kv_cache_holds_each_token_at_its_own_scale(name, kv_heads, head_dim, sinks):
    ops, config = backends.make(name, fp8_cache=True), Attention(2**-13, sinks=sinks)
    q, k, v = qkv(70, 3, kv_heads, head_dim, ops)
    k, v[::2] = k * 1024, v[::2] / 1024  # past FP8's range, and under it
    expected = attend(reference, q, in_fp8(k), in_fp8(v), config, [])
    assert_close(attend(ops, q, k, v, config, [1, 69]), expected)
    assert ops.kv_cache(1, 1, 1, 128).nbytes == 2 * ops.block_size * (128 + 4)
