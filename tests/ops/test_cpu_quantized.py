"""The CPU's kernels on quantized weights, against a float64 product of the unpacked ones."""

import math
from dataclasses import replace

import pytest
import torch
from llvmlite import binding, ir
from torch.nn.functional import pad

from latentgate_models.ops import Experts
from latentgate_models.ops.cpu import backend, packing
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.dit import DitOps
from latentgate_models.ops.cpu.quantized.instructions import (
    add_byte_pairs,
    dot_bytes,
    dot_pairs,
    look_up,
    sum_pairs,
)
from latentgate_models.ops.cpu.vector import HAS_BF16
from latentgate_models.ops.formats import concatenate, dequantize, stack
from tests.ops.cases import NEEDS_INT16, linear, moe_inputs, reference
from tests.ops.quantized import FORMATS, random_weight

ops = CpuOps(2, "auto")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(x, weight):
    """The rows as the kernels are meant to round them."""
    if weight.code == "fp8":
        return x.bfloat16() if HAS_BF16 else x
    depth = x.shape[1]
    order = torch.arange(depth) if weight.order is None else weight.order
    size = 32 if weight.subscales is None else depth // weight.subscales.shape[-1]
    groups = pad(x[:, order], (0, -depth % size)).unflatten(1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-24) / 127
    scales = (scales.view(torch.int32) & ~3).view(torch.float32)
    return ((groups * (1 / scales)).round().double() * scales).flatten(1)[:, order.argsort()]


def check_product(weight, rows):
    columns, depth = weight.shape
    x = torch.randn(rows, depth) * torch.logspace(-6, 6, rows)[:, None]
    x[1, 5], x[2], x[3] = 3000, x[2].abs(), 0
    plain, ours = weight.dequantize().double(), linear(ops, x, weight)
    error = ours - rounded(x, weight).double() @ plain.T
    assert (error.abs() <= 2e-6 * x.norm(dim=1)[:, None] * plain.norm(dim=1)).all()
    assert torch.equal(
        ops.embed([columns - 1, 0, 33], ops.pack(weight)), plain[[-1, 0, 33]].float()
    )
    return x, ours


@pytest.mark.parametrize("name", FORMATS)
def test_only_rows_are_rounded_and_the_same_in_any_batch(name):
    weight = random_weight(name, 70, 512)
    x, together = check_product(weight, 150)
    for count in range(1, 14):
        assert torch.equal(linear(ops, x[7 : 7 + count], weight), together[7 : 7 + count])
    stored = ops.pack(weight).parts[0].weights.panels[0, 0]
    assert stored.nbytes * 8 / ops.block_size / 512 <= weight.bits + 1.1


@pytest.mark.parametrize(("name", "depth"), [("FP8", 200), ("AWQ", 40), ("AWQ", 300)])
def test_a_last_block_may_be_short(name, depth):
    check_product(random_weight(name, 40, depth), 9)


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q5_0", "Q4_K", "MXFP4"])
def test_the_largest_products_do_not_saturate(name):
    weight = random_weight(name, 3, 256)
    weight.codes[0], weight.codes[1], weight.codes[2] = 0, 2**weight.bits - 1, 7
    x = torch.tensor([[127.0] * 256, [-127.0] * 256])
    expected = x @ weight.dequantize().T
    torch.testing.assert_close(linear(ops, x, weight), expected, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_spoils_its_own_row_alone(bad):
    x = torch.randn(3, 256)
    x[1, 77] = bad
    for weight in random_weight("Q4_K", 8, 256), torch.randn(8, 256).half():
        assert linear(ops, x, weight).isfinite().tolist() == [[True] * 8, [False] * 8, [True] * 8]


@NEEDS_INT16
@pytest.mark.parametrize("winograd", [True, False])
@pytest.mark.parametrize("depth", [1, 70, 576, 2048])
def test_int16_is_closer_than_bfloat16_and_never_overflows(monkeypatch, winograd, depth):
    monkeypatch.setattr(backend, "WINOGRAD", winograd)
    weight = (torch.randn(37, depth) * torch.logspace(-3, 3, 37)[:, None]).half()
    x = torch.randn(41, depth) * torch.logspace(-9, 9, 41)[:, None]
    # The largest sums: a row along a column, and two lone numbers that Winograd's product adds.
    weight[0], x[0], x[1], x[2], x[3] = 0.999, 0.999, -weight[5], 0, 0
    weight[1], weight[1, depth // 35], x[2, 0] = 0, 1.999, 1.999
    ours, plain = linear(ops, x, weight), weight.double()
    sizes = x.double().norm(dim=1)[:, None] * plain.norm(dim=1)
    error, rough = ours - x.double() @ plain.T, (x.bfloat16() - x).double() @ plain.T
    assert (error.abs() <= 6e-4 * sizes).all()
    assert (error / sizes)[4:].norm() < (rough / sizes)[4:].norm() / 4
    assert torch.equal(linear(ops, x[7:10], weight), ours[7:10])


@NEEDS_INT16
def test_int16_holds_most_bfloat16_weights_exactly(monkeypatch):
    monkeypatch.setattr(packing, "HAS_BF16", False)
    weight = torch.randn(70, 576).bfloat16()
    packed = ops.pack(weight)
    held = ops.embed(list(range(70)), packed)
    assert packed.parts[0].weights.panels.nbytes / 70 < 1.4 * 2 * 576
    assert (held == weight).float().mean() > 0.9
    assert (held - weight).norm() < 1e-4 * held.norm()


def test_fused_parts_keep_their_formats():
    parts = [random_weight(name, 20, 256) for name in ("Q4_K", "Q4_K", "Q6_K", "desc_act")]
    parts += random_weight("desc_act", 20, 256), torch.randn(20, 256)
    fused, x = concatenate(parts), torch.randn(5, 256)
    bias, start = torch.randn(120), torch.randn(5, 120)
    assert len(fused.parts) == 5
    apart = torch.cat([linear(ops, x, part) for part in parts], 1)
    assert torch.equal(linear(ops, x, fused, bias, start), start + (apart + bias))
    assert torch.equal(ops.embed([119, 41, 3], ops.pack(fused)), dequantize(fused)[[119, 41, 3]])


def test_a_dit_adds_what_int8_rows_lose_in_groups_of_either_size():
    parts = random_weight("Q4_K", 20, 256), random_weight("Q6_K", 20, 256), torch.randn(20, 256)
    fused, x, bias = concatenate(parts), torch.randn(5, 256), torch.randn(60)
    x[0] = 0
    expected = x @ dequantize(fused).T
    error = linear(DitOps(2, "auto"), x, fused, bias) - bias - expected
    assert (error.norm(dim=0) < 3e-4 * expected.norm(dim=0)).all()


@pytest.mark.parametrize("name", ["Q4_K", "desc_act"])
def test_experts(name):
    x, start, (router, *_) = moe_inputs(40, 256)
    gate_up, down = (stack([random_weight(name, n, 256) for _ in range(5)]) for n in (512, 256))

    def run(ops, rows):
        out, weights = torch.zeros_like(start[rows]), map(ops.pack, (router, gate_up, down))
        ops.experts(x[rows], Experts(*weights, 5, 3, True), out)
        return out

    ours, expected = run(ops, slice(None)), run(reference, slice(None))
    assert ((ours - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()
    assert torch.equal(run(ops, slice(9, 10)), ours[9:10])


def test_none_and_exact_and_odd_groups_compute_in_float32(caplog):
    weight, x, out = random_weight("Q8_0", 8, 96), torch.randn(3, 96), torch.empty(3, 8)
    expected = x @ weight.dequantize().T
    ops.linear(x, ops.pack(weight, exact=True), out)
    torch.testing.assert_close([out, linear(CpuOps(2, "none"), x, weight)], [expected] * 2)
    odd = replace(weight, block=40)
    torch.testing.assert_close(linear(ops, x, odd), x @ odd.dequantize().T)
    assert "int8 weights in blocks of 40 have no kernel" in caplog.text


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.006), ("int4", 0.085), ("fp8", 0.03)])
def test_rounding_at_load(precision, error):
    rounding, weight = (
        CpuOps(2, precision),
        torch.randn(600, 256) * torch.logspace(-9, 3, 600)[:, None],
    )
    weight[1], weight[2] = 0, weight[2].abs()
    held = rounding.embed(list(range(600)), rounding.pack(weight))
    assert not held[1].any()
    assert error / 2 < ((held - weight).norm(dim=1) / weight.norm(dim=1)).nanmean() < error


@NEEDS_INT16
def test_the_kv_cache_follows_the_larger_model():
    for large, small in (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32):
        own = CpuOps(2, "auto")
        own.pack(torch.ones(64, 64, dtype=large))
        own.pack(torch.ones(8, 8, dtype=small))
        assert own.kv_cache(1, 1, 1, 64).is_floating_point() == (large == torch.float32)


@pytest.mark.parametrize(
    ("triple", "extension", "lanes", "expected"),
    [
        ("aarch64-linux-gnu", "dotprod", 4, ["sdot", "tbl"]),
        ("x86_64-linux-gnu", "avxvnni", 8, ["vpdpbusd", "vpshufb"]),
        ("x86_64-linux-gnu", "avx512bw", 16, ["vpmaddubsw", "vpmaddwd", "vpshufb"]),
        ("x86_64-linux-gnu", "avx512vnni", 16, ["vpdpbusd", "vpdpwssd", "vpshufb"]),
    ],
)
def test_other_cpus_get_their_instructions(triple, extension, lanes, expected):
    module, words = ir.Module(), ir.VectorType(ir.IntType(32), lanes)
    function = ir.Function(module, ir.FunctionType(words, [words] * 3), "multiply")
    b, (sums, codes, x) = ir.IRBuilder(function.append_basic_block()), function.args
    codes = look_up(b, list(range(0, 32, 2)), codes, extension)
    if extension == "avx512bw":
        shorts = b.bitcast(sums, ir.VectorType(ir.IntType(16), 2 * lanes))
        sums = sum_pairs(b, add_byte_pairs(b, shorts, codes, x))
    else:
        sums = dot_bytes(b, sums, codes, x, extension)
    b.ret(dot_pairs(b, x, codes, sums, extension))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = f"+{extension}" + ",+avx512bw" * (lanes == 16)
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert all(name in assembly for name in expected)
