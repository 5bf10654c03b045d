"""From Hopper on, a kernel may start before the one ahead of it has ended.

A step of one token is hundreds of kernels that last microseconds. Starting early hides their
launches, and lets a product fetch its weights while the small kernels ahead of it run.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

EARLY = bool(cuda_capability_geq(9, 0))  # the value of `launch_pdl` for a kernel that takes turns
_EARLY = tl.constexpr(EARLY)


@triton.jit
def take_turn() -> None:
    """Let the next kernel start, and wait for the last one's end.

    Every program must call it before it returns or touches anything that a step writes.
    """
    if _EARLY:
        gdc_launch_dependents()
        gdc_wait()
