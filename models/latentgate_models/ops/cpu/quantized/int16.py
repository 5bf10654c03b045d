"""16-bit weights and their rows as int16, which x86 multiplies at twice the rate of float32.

Depth is cut into blocks, and a weight's column is rounded just as a row is. A block's scale is a
power of two that keeps its codes' norm below the root of 2³¹, so every dot product fits in int32.
Most bfloat16 weights are then held exactly, and rows are several times closer than in bfloat16.

A block's words are its codes in pairs, its term of Winograd's inner product, and its scale.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

from latentgate_models.ops.cpu.quantized.instructions import (
    EXTENSION,
    SHORTS,
    dot_pairs,
    in_register,
    widen,
)
from latentgate_models.ops.cpu.quantized.rows import load_group
from latentgate_models.ops.cpu.tile import PANEL, ZERO, Line, Matmul, keep_rolled
from latentgate_models.ops.cpu.vector import (
    FLOAT,
    FLOATS,
    I16,
    I32,
    I64,
    REGISTERS,
    WORDS,
    Array,
    broadcast,
    call,
    emit_fma,
    helper,
)

HAS_INT16 = EXTENSION.startswith("avx")
# Without VNNI, a product and its sum are two instructions, and multipliers are the scarcer units.
WINOGRAD = not EXTENSION.endswith("vnni")
TILE_ROWS = 8 if REGISTERS == 32 else 4
BLOCK, STEP = 512, 32  # a block's depth is at most the first, and a multiple of the second
TERM, SCALE, AFTER_CODES = range(3)  # words
NORM, PEAK = 46300, 16383  # of codes: with room for their rounding, and for the sum of two
SMALLEST = 2.0**-60  # scale: a product of two is no denormal


def block_shape(depth: int) -> tuple[int, int]:
    """The number of blocks, and each one's words."""
    blocks = math.ceil(depth / BLOCK)
    return blocks, math.ceil(depth / blocks / STEP) * STEP // 2 + AFTER_CODES


class Int16Panels(NamedTuple):
    panels: Tensor  # [experts, panels, blocks, words, PANEL]

    def columns(self, expert: int, chosen: np.ndarray, depth: int) -> Tensor:
        """In float32: [chosen, depth]."""
        words = self.panels.numpy()[expert, chosen // PANEL, :, :, chosen % PANEL]
        codes = np.ascontiguousarray(words[..., :-AFTER_CODES]).view(np.int16)
        scales = words[..., SCALE - AFTER_CODES, None].view(np.float32)
        return torch.from_numpy((codes * scales).reshape(len(chosen), -1)[:, :depth])


def _round_block(
    b: ir.IRBuilder, read: Callable[[ir.Value], ir.Value], steps: ir.Value, out: ir.Value
) -> None:
    floats, words = ir.VectorType(FLOAT, STEP), ir.VectorType(I32, STEP)
    squares, peaks = (cgutils.alloca_once_value(b, kind(None)) for kind in (floats, words))
    with cgutils.for_range(b, steps) as loop:
        x = read(loop.index)
        sizes = b.and_(b.bitcast(x, words), words([0x7FFFFFFF] * STEP))
        b.store(b.fadd(b.load(squares), b.fmul(x, x)), squares)
        b.store(call(b, f"llvm.umax.v{STEP}i32", words, b.load(peaks), sizes), peaks)
    square = call(b, f"llvm.vector.reduce.fadd.v{STEP}f32", FLOAT, FLOAT(0), b.load(squares))
    square.fastmath.add("reassoc")
    peak = call(b, f"llvm.vector.reduce.umax.v{STEP}i32", I32, b.load(peaks))
    least = FLOAT(SMALLEST)
    for size, most in (call(b, "llvm.sqrt.f32", FLOAT, square), NORM), (peak, PEAK):
        needed = b.fmul(b.bitcast(size, FLOAT), FLOAT(1 / most))
        least = b.select(b.fcmp_ordered(">", needed, least), needed, least)
    scale = b.bitcast(b.and_(b.add(b.bitcast(least, I32), I32(0x7FFFFF)), I32(0x7F800000)), FLOAT)
    inverse, pairs = broadcast(b, b.fdiv(FLOAT(1), scale), STEP), ir.VectorType(I32, STEP // 2)
    terms = cgutils.alloca_once_value(b, pairs(None))
    with cgutils.for_range(b, steps) as loop:
        x = read(loop.index)
        # Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
        shifted = b.bitcast(b.fadd(b.fmul(x, inverse), floats([3 << 22] * STEP)), words)
        codes = b.bitcast(b.trunc(shifted, ir.VectorType(I16, STEP)), pairs)
        target = b.gep(out, [b.mul(loop.index, I64(STEP // 2))])
        b.store(codes, b.bitcast(target, pairs.as_pointer()), align=4)
        swapped = b.shuffle_vector(codes, codes, pairs([i ^ 1 for i in range(STEP // 2)]))
        evens = b.and_(codes, pairs([-1, 0] * (STEP // 4)))
        b.store(dot_pairs(b, b.load(terms), evens, swapped), terms)
    after = b.gep(out, [b.mul(steps, I64(STEP // 2))])
    term = call(b, f"llvm.vector.reduce.add.v{STEP // 2}i32", I32, b.load(terms))
    b.store(b.neg(term), b.gep(after, [I64(TERM)]))
    scale = b.fadd(scale, b.fsub(square, square))  # NaN if a number was, or was infinite
    b.store(b.bitcast(scale, I32), b.gep(after, [I64(SCALE)]))


@intrinsic
def round_blocks(_: Any, row: Any, shape: Any, out: Any) -> Any:
    """Writes blocks of that `block_shape` to `out`, as if zeros followed the row."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        source = context.make_array(row)(context, b, values[0])
        target = context.make_array(out)(context, b, values[2])
        blocks, words = cgutils.unpack_tuple(b, values[1])
        steps = b.udiv(words, I64(STEP // 2))
        with cgutils.for_range(b, blocks) as loop:

            def read(step: ir.Value) -> ir.Value:
                at = b.mul(b.add(b.mul(loop.index, steps), step), I64(STEP))
                return widen(b, row.dtype, load_group(b, source, at, STEP))

            _round_block(b, read, steps, b.gep(target.data, [b.mul(loop.index, words)]))

    return types.void(row, shape, out), generate


@helper
def pack_column(row: Array, panel: Array, column: int, scratch: Array) -> None:
    """Rounds a row into one column of a panel, [blocks, words, PANEL]."""
    blocks, words, _ = panel.shape
    round_blocks(row, (blocks, words), scratch)
    for block in range(blocks):
        for word in range(words):
            panel[block, word, column] = scratch[block * words + word]


class _Int16Matmul(Matmul):
    tile_rows = TILE_ROWS

    def __init__(self, winograd: bool, *arguments: Any) -> None:
        self.winograd = winograd
        super().__init__(*arguments)

    def sums(self, rows: list[ir.Value]) -> list[Line]:
        b, inputs, step = self.b, self.inputs(rows), 2 if self.winograd else 1
        totals = [[cgutils.alloca_once_value(b, ZERO) for _ in range(2)] for _ in rows]
        blocks, words, _ = cgutils.unpack_tuple(b, self.panel.shape)
        with cgutils.for_range(b, blocks) as block:
            start = b.mul(block.index, words)
            end = b.sub(b.add(start, words), I64(AFTER_CODES))
            self.fetch_ahead(4 * PANEL * AFTER_CODES)
            sums = [self._first_sums(x, b.add(end, I64(TERM))) for x in inputs]
            with cgutils.for_range_slice(b, start, end, I64(step)) as (at, _):
                self.fetch_ahead(4 * PANEL * step)
                places = [b.add(at, I64(i)) for i in range(step)]
                lines = list(map(self._line, places))
                for x, own in zip(inputs, sums, strict=True):
                    pairs = [self._word(x, place) for place in places]
                    for total, *weights in zip(own, *lines, strict=True):
                        b.store(self._add_products(b.load(total), pairs, weights), total)
                latch = b.block
            keep_rolled(b, latch)
            scales = self._line(at := b.add(end, I64(SCALE)))
            for x, own, line in zip(inputs, sums, totals, strict=True):
                for exact, scale, total in zip(own, scales, line, strict=True):
                    both = b.fmul(b.bitcast(scale, FLOATS), b.bitcast(self._word(x, at), FLOATS))
                    value = b.sitofp(b.load(exact), FLOATS)
                    b.store(emit_fma(b, value, both, b.load(total)), total)
        return [list(map(b.load, line)) for line in totals]

    def _first_sums(self, x: ir.Value, at: ir.Value) -> Line:
        b = self.b
        terms = [b.add(self._word(x, at), line) for line in self._line(at)]
        return [cgutils.alloca_once_value(b, t if self.winograd else WORDS(None)) for t in terms]

    def _add_products(self, sums: ir.Value, x: Line, w: Line) -> ir.Value:
        """Winograd's x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁ is exact in integers."""
        b = self.b
        if not self.winograd:
            return dot_pairs(b, sums, x[0], w[0], EXTENSION)
        first, second = (
            b.bitcast(b.add(b.bitcast(x[i], SHORTS), b.bitcast(w[1 - i], SHORTS)), WORDS)
            for i in range(2)
        )
        return in_register(b, dot_pairs(b, sums, first, second))

    def _line(self, at: ir.Value) -> Line:
        b = self.b
        line = b.bitcast(b.gep(self.panel.data, [b.mul(at, I64(PANEL))]), WORDS.as_pointer())
        return [b.load(b.gep(line, [I64(half)]), align=4) for half in range(2)]

    def _word(self, x: ir.Value, at: ir.Value) -> ir.Value:
        b = self.b
        return broadcast(b, b.load(b.gep(b.bitcast(x, I32.as_pointer()), [at])))


@intrinsic
def times_int16_panel(
    _: Any, winograd: Any, x: Any, panel: Any, out: Any, add: Any, ahead: Any, bias: Any
) -> Any:
    """As `times_panel`, for a panel of [blocks, words, PANEL] and rows from `round_blocks`."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _Int16Matmul(*winograd.value, context, b, signature.args[1:], values[1:]).emit()

    return types.void(winograd, x, panel, out, types.boolean, types.intp, bias), generate
