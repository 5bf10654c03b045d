"""What this CPU can do at most, on all its cores: python -m benchmarks.hardware"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from latentgate_models.cgroup import usable_cores
from latentgate_models.ops.cpu.vector import HAS_BF16, LANES, VECTOR, emit_dot, fma, splat, total

CORES, ITERATIONS = usable_cores(), 10_000_000


@intrinsic
def dot(_: Any, x: Any, y: Any, z: Any) -> Any:
    return VECTOR(x, y, z), lambda context, b, signature, values: emit_dot(b, *values)


def rate(op: Any) -> float:
    """Instructions a second, in fifteen independent chains that touch no memory."""

    @numba.njit(nogil=True)
    def multiply(start: float) -> float:
        x = splat(start)
        a, b, c, d, e = x, x + 1, x + 2, x + 3, x + 4
        f, g, h, i, j = a + 5, b + 5, c + 5, d + 5, e + 5
        k, m, n, p, q = f + 5, g + 5, h + 5, i + 5, j + 5
        for _ in range(ITERATIONS):
            a, b, c, d, e = op(x, x, a), op(x, x, b), op(x, x, c), op(x, x, d), op(x, x, e)
            f, g, h, i, j = op(x, x, f), op(x, x, g), op(x, x, h), op(x, x, i), op(x, x, j)
            k, m, n, p, q = op(x, x, k), op(x, x, m), op(x, x, n), op(x, x, p), op(x, x, q)
        return total(a + b + c + d + e + f + g + h + i + j + k + m + n + p + q)

    return CORES * ITERATIONS * 15 / seconds(multiply, [0.1] * CORES)


@numba.njit(nogil=True)
def read(words: np.ndarray) -> int:
    """Four streams at once, which is what the memory system likes best."""
    result = 0
    for i in range(words.shape[1]):
        result += words[0, i] + words[1, i] + words[2, i] + words[3, i]
    return result


def seconds(work: Callable[..., object], arguments: list[object]) -> float:
    times = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(15):
            start = time.perf_counter()
            list(pool.map(work, arguments))
            times.append(time.perf_counter() - start)
    return median(times)


if __name__ == "__main__":
    print(f"{rate(fma) * 2 * LANES / 1e9:.0f} GFLOP/s in float32")
    if HAS_BF16:
        print(f"{rate(dot) * 4 * LANES / 1e9:.0f} GFLOP/s in bfloat16")
    memory = np.ones((CORES, 4, 2**26 // 4 // CORES + 520), np.int64)
    bandwidth = memory.nbytes / seconds(read, list(memory))
    print(f"{bandwidth / 1e9:.0f} GB/s")
