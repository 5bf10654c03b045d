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


def make(name):
    if name == "cpu":
        from latentgate_models.ops.cpu.backend import CpuOps

        return CpuOps(threads=2)
    if name == "interpreted":
        _interpret()
    from latentgate_models.ops.cuda import attention
    from latentgate_models.ops.cuda.backend import CudaOps

    if name == "gpu":
        return CudaOps()
    attention.PROGRAMS = 12  # each costs the interpreter milliseconds
    ops = CudaOps("cpu", torch.float32)  # the interpreter has no bf16 matmuls
    ops.capture_batches = lambda *_: []  # they would take it minutes
    return ops


@cache
def _interpret():
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    os.environ["TRITON_INTERPRET"] = "1"
    # If torch imported Triton earlier, its own functions, such as `tl.sum`, missed that setting.
    interpreted = cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **named: interpreted(self.fn)(*args, **named)
