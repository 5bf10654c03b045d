"""What is the CUDA back end's own: compiling, padding and replaying."""

import json
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentgate_models.ops import SamplingRow, Span, cuda
from latentgate_models.ops.cuda import graph_capture, planning
from latentgate_models.ops.reference import ReferenceOps
from tests.ops import backends
from tests.ops.cases import assert_close, put, randn

CPU = torch.device("cpu")
planner = planning.Planner(CPU)


@pytest.fixture(params=backends.CUDA)
def ops(request):
    return backends.make(request.param)


SHARED = {"86": 99 << 10, "89": 99 << 10, "90": 227 << 10, "100": 227 << 10}


def compile_for(arch, *parts):
    pytest.importorskip("triton")
    env, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.ops.compiled", arch, *parts]
    result = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = list(map(json.loads, result.stdout.splitlines()))
    assert kernels and all(each["built"] and each["shared"] <= SHARED[arch] for each in kernels)
    assert all(k["mma"] for k in kernels if k["name"] in ("_attend", "_grouped_matmul", "_matmul"))
    return kernels


@pytest.mark.parametrize(
    "arch", ["86", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("89", "90", "100"))]
)
def test_every_kernel_compiles(arch):
    kernels = compile_for(arch, "usual", "sample")
    source = "".join(file.read_text() for file in Path(cuda.__file__).parent.rglob("*.py"))
    jitted = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    launched = {name for name in jitted if not re.search(rf"(?<!def )\b{name}\(", source)}
    missing = launched ^ {kernel["name"] for kernel in kernels}
    assert missing == ({"_round_rows"} if arch == "86" else set())  # it has no FP8 tensor cores
    assert any(kernel["fp8_mma"] for kernel in kernels) == (arch != "86")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["invariant", "fp8_cache", "quantized"])
@pytest.mark.parametrize("arch", SHARED)
def test_every_tile_and_format_compiles(arch, part):
    kernels = compile_for(arch, part)
    if part != "fp8_cache":  # another kind of instruction might round in another way
        assert len({str(kernel["mma"]) for kernel in kernels if kernel["name"] == "_matmul"}) == 1


def spans_of(lengths):
    return [
        Span([0] * length, 7 * i, [100 * i + block for block in range(20)], min(length, i % 3))
        for i, length in enumerate(lengths)
    ]


LENGTHS = st.lists(st.sampled_from([1, 1, 1, 2, 16, 17, 64, 65, 300]), min_size=1, max_size=30)


@given(LENGTHS)
def test_a_plan_covers_each_row_once_and_padding_touches_nothing(lengths):
    reference, spans = ReferenceOps(), spans_of(lengths)
    reference.block_size = planning.BLOCK_SIZE
    ours, expected = planner.batch(spans), reference.batch(spans)
    assert ours.positions.tolist() == expected.positions.tolist()
    assert ours.outputs.tolist() == expected.outputs.tolist()
    slots = [s for rows, own in expected.plan for s in own[expected.positions[rows]].tolist()]
    assert ours.plan.slots.tolist() == slots + [-1] * (ours.padded.rows - ours.rows)
    tiles = torch.cat([ours.plan.decode_tiles, ours.plan.prefill_tiles]).view(-1, 4).tolist()
    reached = sorted(
        (row + i, int(ours.plan.block_tables[table + block]) * planning.BLOCK_SIZE + within)
        for row, count, start, table in tiles
        for i in range(count)
        for block, within in [divmod(start + i, planning.BLOCK_SIZE)]
    )
    assert reached == list(enumerate(slots))
    assert ours.padded.rows <= 1 << (ours.rows - 1).bit_length()


def layout(batch):
    *sized, block_tables = batch.positions, batch.outputs, *batch.plan
    return [(part.storage_offset(), len(part)) for part in sized], block_tables.data_ptr()


CAPTURED = {
    batch.shape: layout(batch)
    for batch in (planner.batch(spans).padded for spans in planning.capture_batches(4096, 8192))
}


@given(LENGTHS)
def test_a_small_batch_lies_where_a_captured_one_did(lengths):
    batch = planner.batch(spans_of(lengths)).padded
    if sum(lengths) > planning.GRAPH_ROWS:
        assert (batch.shape, batch.rows) == (None, sum(lengths))
    else:
        assert layout(batch) == CAPTURED[batch.shape]


def test_capture_batches_keep_within_the_limits():
    batches = list(planning.capture_batches(50, context=10))
    assert max(len(span.tokens) for spans in batches for span in spans) <= 10
    assert max(map(len, batches)) == 50


def test_buckets_waste_less_than_a_quarter():
    assert all(n <= graph_capture.bucket(n) < 1.25 * n for n in range(1, 5000))
    assert len(set(map(graph_capture.bucket, range(1, 513)))) == 32


def test_a_replay_repeats_what_was_captured_on_new_values(ops):
    x, out, other = (torch.ones(1, 4, device=ops.device, dtype=ops.dtype) for _ in range(3))
    weight = ops.pack(torch.eye(4))
    ops.batch([Span([0], 0, [0], 1)])
    for _ in range(graph_capture.WARMUP_RUNS):
        ops.replay("key", lambda: ops.linear(x, weight, out, add=True))
    x.fill_(10)
    ops.replay("key", lambda: other.zero_())
    assert (out.tolist(), other.tolist()) == ([[11 + graph_capture.WARMUP_RUNS] * 4], [[1] * 4])


def test_another_threads_wait_does_not_keep_a_pass_from_capture(monkeypatch):
    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    with ThreadPoolExecutor(1) as encoder:
        assert not graph_capture._waits(lambda: encoder.submit(wait).result())
    assert graph_capture._waits(wait)


def test_queued_tokens_reach_the_next_embedding(ops):
    logits = torch.tensor([[0, 0, 1], [0, 1, 0], [torch.nan] * 3]).to(ops.device, ops.dtype)
    tokens = ops.sample_async(logits, [SamplingRow(row, 0, 0) for row in range(3)])
    embedded = ops.embed([~1, 1, ~0, ~2], ops.pack(torch.tensor([[5.0], [6], [7]])))
    assert (tokens(), embedded.flatten().tolist()) == ([2, 1, -1], [6, 6, 7, 5])


@pytest.mark.parametrize(("groups", "channels", "side"), [(32, 128, 19), (3, 30, 40), (4, 4, 1)])
def test_group_norm(ops, monkeypatch, groups, channels, side):
    from latentgate_models.ops.cuda import group_norm

    monkeypatch.setattr(group_norm, "PARTS", 4)
    ours = group_norm.GroupNorm(groups, channels).requires_grad_(False)
    weight, bias = (part.copy_(randn(channels, ops=ops)) for part in ours.parameters())
    x = randn(2, channels, side, 7, ops=ops).add(1).to(ops.dtype).float()
    expected = torch.nn.functional.group_norm(x, groups, weight, bias)
    assert_close(ours.to(ops.device, ops.dtype)(put(ops, x)).flatten(1), expected.flatten(1))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
def test_group_norm_runs_on_its_inputs_gpu_from_any_thread():
    from latentgate_models.ops.cuda.group_norm import GroupNorm

    ours, x = GroupNorm(4, 8, device="cuda:1").requires_grad_(False), torch.randn(2, 8, 9, 9)
    with ThreadPoolExecutor(1) as decoder:
        normed = decoder.submit(ours, x.to("cuda:1")).result()
    torch.testing.assert_close(normed.cpu(), torch.nn.functional.group_norm(x, 4))
