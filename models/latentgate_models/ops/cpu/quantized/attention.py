"""Attention's two matmuls on a cache of `INT_PAIRS`.

Queries and keys are rounded as `int16` rounds rows and weights. A token's values have one scale,
which multiplies its softmax weight; a query's weights for one KV tile then share another.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.quantized.instructions import EXTENSION, dot_pairs, in_register
from latentgate_models.ops.cpu.tile import PANEL, Line, Matmul, keep_rolled, row_address
from latentgate_models.ops.cpu.vector import (
    FLOATS,
    I32,
    I64,
    LANES,
    REGISTERS,
    WORDS,
    Array,
    broadcast,
    fma,
    helper,
    if_less,
    load,
    peak,
    splat,
    store,
    total,
    two_vectors,
)

# The codes of a query's weights have this norm, and 256 values of this size one below 2³¹ / NORM.
NORM, LARGEST_VALUE = np.float32(32700), np.float32(4095)
TINY = np.float32(1e-30)


@helper
def value_scale(row: Array) -> np.float32:
    sizes, zeros = splat(TINY), splat(0)
    for i in range(0, len(row), LANES):
        x = load(row, i, 0)
        size = if_less(x, 0, 0 - x, x)
        sizes, zeros = if_less(sizes, size, size, sizes), zeros + (x - x)  # NaN stays NaN
    return peak(sizes) / LARGEST_VALUE + total(zeros)


@helper
def round_weights(weights: Array, scales: Array, block_table: Array, codes: Array) -> np.float32:
    """Multiplies one query's weights by the values' scales, and rounds them. Returns their scale.

    `codes` may start where `weights` does.
    """
    even = odd = splat(TINY)
    for i in range(len(weights) // PANEL):
        own, factors = two_vectors(weights, i * PANEL), two_vectors(scales[block_table[i]], 0)
        first, second = load(own, 0, 0), load(own, LANES, 0)
        # A hidden token's scale may be anything.
        first = if_less(0, first, first * load(factors, 0, 0), 0)
        second = if_less(0, second, second * load(factors, LANES, 0), 0)
        store(own, 0, first)
        store(own, LANES, second)
        even, odd = fma(first, first, even), fma(second, second, odd)
    unit = np.sqrt(total(even + odd)) / NORM
    inverse = splat(np.float32(1) / unit)
    for i in range(0, len(weights), PANEL):
        source, target = two_vectors(weights, i), two_vectors(codes, i)
        first, second = load(source, 0, 0) * inverse, load(source, LANES, 0) * inverse
        store(target, 0, first)
        store(target, LANES, second)
    return unit


class _ValuesMatmul(Matmul):
    tile_rows = 8 if REGISTERS == 32 else 6

    def __init__(self, table: Any, units: Any, *arguments: Any) -> None:
        self.table, self.units = table, units
        super().__init__(*arguments)

    def sums(self, rows: list[ir.Value]) -> list[Line]:
        b, inputs, lines = self.b, self.inputs(rows), PANEL // 2
        sums = [[cgutils.alloca_once_value(b, WORDS(None)) for _ in range(2)] for _ in rows]
        with cgutils.for_range(b, b.extract_value(self.table.shape, 0)) as loop:
            block = b.sext(b.load(b.gep(self.table.data, [loop.index])), I64)
            panel = b.bitcast(row_address(b, self.panel, block), WORDS.as_pointer())
            for step in range(lines):
                line = [b.load(b.gep(panel, [I64(2 * step + half)]), align=4) for half in range(2)]
                at = b.add(b.mul(loop.index, I64(lines)), I64(step))
                for x, own in zip(inputs, sums, strict=True):
                    pair = broadcast(b, b.load(b.gep(b.bitcast(x, I32.as_pointer()), [at])))
                    for each, values in zip(own, line, strict=True):
                        added = dot_pairs(b, b.load(each), pair, values, EXTENSION)
                        b.store(in_register(b, added), each)
            latch = b.block
        keep_rolled(b, latch)
        units = [broadcast(b, b.load(row_address(b, self.units, row))) for row in rows]
        return [
            [b.fmul(b.sitofp(b.load(each), FLOATS), unit) for each in own]
            for own, unit in zip(sums, units, strict=True)
        ]


@intrinsic
def add_values(_: Any, block_table: Any, units: Any, codes: Any, panels: Any, out: Any) -> Any:
    """out[rows, :PANEL] += units[rows, :1] · codes @ the listed of `panels`, one after another."""
    kinds = block_table, units, codes, panels, out

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        arrays = (context.make_array(kinds[i])(context, b, values[i]) for i in range(2))
        rest = [*kinds[2:], types.boolean, types.intp, types.none]
        _ValuesMatmul(
            *arrays, context, b, rest, [*values[2:], cgutils.true_bit, I64(0), None]
        ).emit()

    return types.void(*kinds), generate
