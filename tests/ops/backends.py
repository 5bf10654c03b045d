"""The back ends under test. Without a GPU, Triton's interpreter runs the CUDA one on the CPU."""

import os
from functools import cache

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
ON_GPU = pytest.param(
    "gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")]
)
INTERPRETED = pytest.param(
    "interpreted", marks=pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU instead")
)
CUDA = [INTERPRETED, ON_GPU]


def make(name, checked=False, **options):
    if name == "cpu":
        from latentgate_models.ops.cpu.backend import CpuOps

        return CpuOps(threads=2)
    if name == "interpreted":
        _interpret()
    from latentgate_models.ops.cuda.attention import paged
    from latentgate_models.ops.cuda.backend import CudaOps
    from latentgate_models.ops.cuda.self_check import CheckedCudaOps

    kind = CheckedCudaOps if checked else CudaOps
    if name == "gpu":
        return kind(**options)
    paged.PROGRAMS = 12  # each costs the interpreter milliseconds
    ops = kind("cpu", torch.float32, **options)  # the interpreter has no bf16 matmuls
    ops.capture_batches = lambda *_: []  # they would take it minutes
    return ops


@cache
def _interpret():
    pytest.importorskip("triton")
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    os.environ["TRITON_INTERPRET"] = "1"
    # If torch imported Triton earlier, its own functions, such as `tl.sum`, missed that setting.
    interpreted, modules = cache(interpreter.InterpretedFunction), set()

    def call(self, *args, **named):
        if self.fn.__module__ not in modules:  # Triton patches at each call, for most of its time
            modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return interpreted(self.fn).rewrite()(*args, **named)

    JITFunction.__call__ = interpreter.InterpretedFunction.__call__ = call


def add_in_order(monkeypatch):
    """As on tensor cores, and unlike in numpy, a product's place in its tile does not round it."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def dot(_, a, b, sums, *options):
        total = sums.data.copy()
        for left, right in zip(a.data.T, b.data, strict=True):
            total += left[:, None] * right
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
