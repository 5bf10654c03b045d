"""What this CPU can do at most, on all its cores: python -m benchmarks.hardware"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numba
import numpy as np

from latentgate_models.ops.cpu.backend import usable_cores
from latentgate_models.ops.cpu.vector import LANES, fma, splat, total

CORES, TURNS = usable_cores(), 20_000_000


@numba.njit(nogil=True)
def multiply(x: float) -> float:
    """Ten independent chains of multiply-adds, which touch no memory."""
    a, b, c, d, e = splat(x), splat(x + 1), splat(x + 2), splat(x + 3), splat(x + 4)
    f, g, h, i, j = a + 5, b + 5, c + 5, d + 5, e + 5
    for _ in range(TURNS):
        a, b, c, d, e = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e)
        f, g, h, i, j = fma(x, x, f), fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j)
    return total(a + b + c + d + e + f + g + h + i + j)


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
    flops = CORES * TURNS * 10 * 2 * LANES / seconds(multiply, [0.1] * CORES)
    memory = np.ones((CORES, 4, 2**26 // 4 // CORES + 520), np.int64)
    bandwidth = memory.nbytes / seconds(read, list(memory))
    print(f"{flops / 1e9:.0f} GFLOP/s in float32, {bandwidth / 1e9:.0f} GB/s")
