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


@triton.jit
def prefetch(first: tl.tensor, size: tl.tensor) -> None:
    """Before `pdl_wait`: have `size` bytes brought to the L2 cache. Both are multiples of 16."""
    if _USE_PDL:
        tl.inline_asm_elementwise(
            """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
            @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r",
            [first.to(tl.int64), size.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
