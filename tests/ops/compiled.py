"""Compiles every kernel with no GPU: `python -m tests.ops.compiled 90` prints JSON lines for sm_90.

The back end is called with the shapes of real models, and each launch is turned into a compilation,
so the types, constants and alignments are those of a real launch.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from latentgate_models.ops import Attention, Experts, SamplingRow, Span, StateSlots
from latentgate_models.ops.recurrent import GatedNorm, TimeSteps, scan_state_shape


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attention(ops, heads, kv_heads, head_dim, config, *batches):
    kv_cache = ops.kv_cache(1, 1, kv_heads, head_dim)[0]
    for lengths in batches:
        batch = ops.batch([Span([0] * length, 0, [0], 1) for length in lengths])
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


def launch_all():
    # Importing them asks the driver for the card.
    from latentgate_models.ops.cuda.backend import CudaOps
    from latentgate_models.ops.cuda.group_norm import GroupNorm

    ops = CudaOps("cpu")
    alone, mixed = [1], [1] * 200 + [40]
    attention(ops, 32, 8, 128, Attention(0.088), alone, mixed)  # Llama 3.1 8B
    attention(ops, 32, 8, 64, Attention(0.125), alone, mixed)  # Llama 3.2 1B
    attention(ops, 64, 8, 64, Attention(0.125, 128, sinks=empty(64)), alone)  # gpt-oss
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
    weights = empty(32, 1024), empty(32, 1024, 1024), empty(32, 1024, 512)  # Granite 3.1 1B
    for rows in 1, 100:
        experts = Experts(*map(ops.pack, weights), 32, 8, True)
        ops.experts(empty(rows, 1024), experts, empty(rows, 1024))
    for dtype in torch.bfloat16, torch.float32:
        ops.sample(empty(1, 128256, dtype=dtype), [SamplingRow(0, 0.5, 1.0)])


def main(arch):
    target = {"get_current_target": lambda: GPUTarget("cuda", int(arch), 32)}
    driver.set_active(SimpleNamespace(get_current_device=int, get_current_stream=int, **target))
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    launch_all()
    for kernel in kernels.values():
        facts = {
            "name": kernel.name,
            "built": f".target sm_{arch}" in kernel.asm["ptx"] and len(kernel.asm["cubin"]) > 0,
            "shared": kernel.metadata.shared,
            "tensor_cores": "mma." in kernel.asm["ptx"],
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1])
