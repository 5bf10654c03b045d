"""Compiles every kernel with no GPU: `python -m tests.ops.compiled 90 PART...` prints JSON lines.

The back end is called with the shapes of real models, and each launch is turned into a compilation,
so the types, constants and alignments are those of a real launch.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from latentgate_models.ops import Attention, Experts, SamplingRow, Span, StateSlots
from latentgate_models.ops.recurrent import GatedNorm, TimeSteps, scan_state_shape
from tests.ops.quantized import FORMATS, random_weight

ALONE, MIXED = [1], [1] * 200 + [40]
TILES = 1, 3, 40, 300  # rows that take each kernel and tile of the matmul


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attention(ops, heads, kv_heads, head_dim, config, *batches, invariant=False):
    kv_cache = ops.kv_cache(1, 1, kv_heads, head_dim)[0]
    for lengths in batches:
        batch = ops.batch(
            [Span([0] * length, 0, [0], 1, invariant=invariant) for length in lengths]
        )
        qkv = empty(batch.rows, heads + 2 * kv_heads, head_dim)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        ops.norm(q, empty(head_dim, dtype=torch.float32), 1e-5, q)
        ops.rotary(qkv[:, :-kv_heads], empty(64, 2, head_dim // 2, dtype=torch.float32), batch)
        ops.attention(q, k, v, kv_cache, batch, config, empty(*q.shape))


def recurrent(ops, groups, heads, key_dim, value_dim, delta):
    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    plan = ops.batch([Span([0] * 40, 0, [0], 1, state=StateSlots(-1, ((40, 0),)))]).states
    width = 2 * groups * key_dim + heads * value_dim
    x, k, v = empty(40, width), empty(40, groups, key_dim), empty(40, heads, value_dim)
    ops.causal_conv(x, floats(4, width), floats(width), True, floats(1, 3, width), plan, x)
    dt, decay, steps = empty(40, heads), floats(40, heads), TimeSteps(floats(heads), floats(heads))
    ops.scan_gates(dt, steps, dt if delta else None, decay, decay)
    states = floats(1, *scan_state_shape(heads, key_dim, value_dim))
    ops.scan(
        k, k, v, decay[..., None], decay, delta, None if delta else floats(heads), states, plan, v
    )
    ops.gated_norm(v, v, GatedNorm(v[0], 1e-6, True, not delta), v)


def backend(**options):
    from latentgate_models.ops.cuda.backend import CudaOps  # it asks the driver for the card

    return CudaOps("cpu", **options)


def linear(ops, weight, *row_counts):
    (width, depth), packed = weight.shape, ops.pack(weight, empty(len(weight.codes)))
    for rows in row_counts:
        ops.linear(empty(rows, depth), packed, empty(rows, width), add=True)
    return packed


def experts(ops, up, down, *row_counts):
    packed = Experts(*map(ops.pack, (empty(up.shape[0], 1024), up, down)), up.shape[0], 8, True)
    for rows in row_counts:
        ops.experts(empty(rows, 1024), packed, empty(rows, 1024))


def usual():
    from latentgate_models.ops.cuda.group_norm import GroupNorm

    ops = backend()
    attention(ops, 32, 8, 128, Attention(0.088), ALONE, MIXED)  # Llama 3.1 8B
    attention(ops, 32, 8, 64, Attention(0.125), ALONE, MIXED)  # Llama 3.2 1B
    attention(ops, 64, 8, 64, Attention(0.125, 128, sinks=empty(64)), ALONE)  # gpt-oss
    attention(ops, 8, 4, 256, Attention(0.0625, 4096, 50.0), [40])  # Gemma 2
    recurrent(ops, 16, 32, 128, 128, delta=True)  # Qwen3.5 9B
    recurrent(ops, 1, 48, 128, 64, delta=False)  # Granite 4.0 H Tiny
    ops.embed([0], (empty(8, 4096), None))
    ops.norm(empty(1, 4096), empty(4096, dtype=torch.float32), 1e-5, empty(1, 4096))
    for width, depth, add in (6144, 4096, False), (4096, 14336, True):
        ops.linear(empty(1, depth), (empty(width, depth), empty(width)), empty(1, width), add)
    for channels in 128, 512:
        GroupNorm(32, channels, dtype=torch.bfloat16)(empty(1, channels, 64, 64))
    ops.swiglu(empty(1, 2 * 14336), empty(1, 14336))
    experts(ops, empty(32, 1024, 1024), empty(32, 1024, 512), 1, 100)  # Granite 3.1 1B
    for dtype in torch.bfloat16, torch.float32:
        ops.sample(empty(1, 128256, dtype=dtype), [SamplingRow(0, 0.5, 1.0)])


def sample():
    """Each kernel that `usual` leaves out, once."""
    ops = backend(fp8_cache=True)
    attention(ops, 32, 8, 128, Attention(0.088), ALONE, invariant=True)
    ops.batch([Span([0], 0, [0], 1)])
    ops.embed([0], linear(ops, random_weight("Q5_K", 256, 4096), 1, 3))
    linear(ops, random_weight("FP8", 256, 4096), 3)


def invariant():
    ops = backend()
    attention(ops, 32, 8, 128, Attention(0.088), ALONE, MIXED, invariant=True)
    attention(ops, 64, 8, 64, Attention(0.125, 128, sinks=empty(64)), ALONE, invariant=True)
    attention(ops, 16, 4, 256, Attention(0.0625), ALONE, [40], invariant=True)  # Qwen3.5 9B
    for each in False, True:
        attention(ops, 8, 2, 512, Attention(1.0), [1, 40], invariant=each)  # Gemma 4
    for rows in TILES:
        ops.linear(empty(rows, 4096), (empty(6144, 4096), None), empty(rows, 6144))
    experts(ops, empty(32, 1024, 1024), empty(32, 1024, 512), 1, 1000)


def fp8_cache():
    ops = backend(fp8_cache=True)
    attention(ops, 32, 8, 128, Attention(0.088), ALONE, MIXED)
    attention(ops, 32, 8, 128, Attention(0.088), [40], invariant=True)
    attention(ops, 64, 8, 64, Attention(0.125, 128, sinks=empty(64)), ALONE)
    attention(ops, 16, 4, 256, Attention(0.0625), [40], invariant=True)


def quantized():
    ops = backend()
    for name in FORMATS:
        # These take the most shared memory.
        rows = TILES if name in ("Q6_K", "Q8_0", "NVFP4", "FP8") else TILES[:2]
        ops.embed([0], linear(ops, random_weight(name, 256, 4096), *rows))
    up, down = random_weight("MXFP4", 8, 256, 1024), random_weight("FP8", 8, 1024, 128)
    experts(ops, up, down, 1, 3, 200)


PARTS = {part.__name__: part for part in (usual, sample, invariant, fp8_cache, quantized)}


def main(arch, *parts):
    target = {"get_current_target": lambda: GPUTarget("cuda", int(arch), 32)}
    driver.set_active(SimpleNamespace(get_current_device=int, get_current_stream=int, **target))
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    for part in parts:
        PARTS[part]()
    for kernel in kernels.values():
        facts = {
            "name": kernel.name,
            "built": f".target sm_{arch}" in kernel.asm["ptx"] and len(kernel.asm["cubin"]) > 0,
            "shared": kernel.metadata.shared,
            "mma": sorted(set(re.findall(r"\b(?:mma|wgmma|tcgen05\.mma)\b", kernel.asm["ptx"]))),
            "fp8_mma": bool(re.search(r"mma.*(e4m3|f8f6f4)", kernel.asm["ptx"])),
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
