"""Programmatic dependent launch: from Hopper on, a kernel may start before the last has ended.

A step of one token is hundreds of kernels that last microseconds. Starting early hides their
launches, and lets a matmul fetch its weights while the small kernels ahead of it run.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

USE_PDL = bool(cuda_capability_geq(9, 0))  # the value of `launch_pdl` wherever `pdl_wait` is
_USE_PDL = tl.constexpr(USE_PDL)


@triton.jit
def pdl_wait() -> None:
    """Let the next kernel start, and wait for the last one's end.

    Every program must call it before it returns or touches anything that a step writes.
    """
    if _USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
