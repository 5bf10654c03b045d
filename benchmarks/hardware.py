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
from latentgate_models.ops.cpu.quantized.instructions import (
    EXTENSION,
    SHORT_SUMS,
    SHORTS,
    add_byte_pairs,
    dot_bytes,
    dot_pairs,
    in_register,
)
from latentgate_models.ops.cpu.quantized.int16 import HAS_INT16, WINOGRAD
from latentgate_models.ops.cpu.vector import (
    FLOATS,
    HAS_BF16,
    LANES,
    VECTOR,
    WORDS,
    emit_dot,
    fma,
    splat,
    total,
)

CORES, ITERATIONS = usable_cores(), 10_000_000


def instruction(emit: Callable[..., Any]) -> Any:
    """`emit` takes a builder, two factors and the sums, all as words.

    Where a product and its sum are two instructions, a factor is made of the sums, or the product
    would be computed only once.
    """

    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> Any:
        return b.bitcast(emit(b, *(b.bitcast(each, WORDS) for each in values)), FLOATS)

    return intrinsic(lambda _, x, y, z: (VECTOR(x, y, z), generate))


def bfloat16(b: Any, x: Any, y: Any, sums: Any) -> Any:
    return emit_dot(b, x, y, b.bitcast(sums, FLOATS))


def int16(b: Any, x: Any, y: Any, sums: Any) -> Any:
    """Without VNNI, a step of Winograd's inner product, which does the work of two."""
    if WINOGRAD:
        x, y = (add(b.bitcast(sums, SHORTS), b.bitcast(x, SHORTS)) for add in (b.add, b.sub))
    return in_register(b, dot_pairs(b, sums, x, y, EXTENSION))


def int8(b: Any, x: Any, y: Any, sums: Any) -> Any:
    """Without VNNI, only codes of fewer than 8 bits can be multiplied this way."""
    if SHORT_SUMS:
        return add_byte_pairs(b, b.bitcast(sums, SHORTS), sums, y)
    return dot_bytes(b, sums, x, y)


def rate(op: Any) -> float:
    """Instructions a second, in twelve independent chains that touch no memory."""

    @numba.njit(nogil=True)
    def multiply(start: float) -> float:
        x = splat(start)
        a, b, c, d = x, x + 1, x + 2, x + 3
        e, f, g, h = a + 4, b + 4, c + 4, d + 4
        i, j, k, m = e + 4, f + 4, g + 4, h + 4
        for _ in range(ITERATIONS):
            a, b, c, d = op(x, x, a), op(x, x, b), op(x, x, c), op(x, x, d)
            e, f, g, h = op(x, x, e), op(x, x, f), op(x, x, g), op(x, x, h)
            i, j, k, m = op(x, x, i), op(x, x, j), op(x, x, k), op(x, x, m)
        return total(a + b + c + d + e + f + g + h + i + j + k + m)

    return CORES * ITERATIONS * 12 / seconds(multiply, [0.1] * CORES)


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
    for name, available, op, products in (
        ("float32", True, fma, 1),
        ("bfloat16", HAS_BF16, instruction(bfloat16), 2),
        ("int16", HAS_INT16, instruction(int16), 4 if WINOGRAD else 2),
        ("int8", EXTENSION, instruction(int8), 4),
    ):
        if available:
            print(f"{rate(op) * 2 * products * LANES / 1e9:.0f} GOP/s in {name}")
    memory = np.ones((CORES, 4, 2**26 // 4 // CORES + 520), np.int64)
    bandwidth = memory.nbytes / seconds(read, list(memory))
    print(f"{bandwidth / 1e9:.0f} GB/s")
