"""Rows times one quantized panel: each group's products are summed, then scaled and added up."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.quantized.instructions import (
    EXTENSION,
    I8,
    SHORT_SUMS,
    SHORTS,
    SIGNED,
    add_byte_pairs,
    constant,
    dot_bytes,
    dot_pairs,
    in_register,
    look_up,
    sum_pairs,
    widen,
)
from latentgate_models.ops.cpu.quantized.layout import CHUNK, FP8_STEPS, Layout
from latentgate_models.ops.cpu.quantized.rows import OFFSET, ORIGIN, SCALE, START, SUM
from latentgate_models.ops.cpu.tile import ZERO, Line, Matmul, keep_rolled
from latentgate_models.ops.cpu.vector import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    FLOATS,
    I16,
    I32,
    I64,
    LANES,
    REGISTERS,
    WORDS,
    broadcast,
    emit_dot,
    emit_fma,
)

TILE_ROWS = 6 if REGISTERS == 32 else 4  # two sums a row, and two totals that may be spilled
# Twice each E2M1 value is an integer, here with a zero point of 12.
FP4_TABLE = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
_ELEMENTS = {"int8": types.int8, "uint16": BFLOAT16, "float16": FLOAT16, "float32": types.float32}

Record = tuple[ir.Value, np.dtype]  # a block or a chunk: its address and its fields
Steps = Iterator[tuple[int, Line]]  # each four of a group's depth: their number and their codes


class _QuantizedMatmul(Matmul):
    tile_rows = TILE_ROWS

    def __init__(self, layout: Layout, *arguments: Any) -> None:
        self.layout = layout
        super().__init__(*arguments)

    def sums(self, rows: list[ir.Value]) -> list[Line]:
        b, layout, inputs = self.b, self.layout, self.inputs(rows)
        totals = [[cgutils.alloca_once_value(b, ZERO) for _ in range(2)] for _ in rows]
        blocks, block_bytes = cgutils.unpack_tuple(b, self.panel.shape)
        head, fields = layout.block(0), layout.chunk()
        at = cgutils.alloca_once_value(b, I64(0))  # in each row
        with cgutils.for_range(b, blocks) as loop:
            block = b.gep(self.panel.data, [b.mul(loop.index, block_bytes)])
            self.fetch_ahead(head.itemsize)
            offsets = I64(head.itemsize), block_bytes, I64(fields.itemsize)
            with cgutils.for_range_slice(b, *offsets) as (offset, _):
                self.fetch_ahead(fields.itemsize)
                for group in range(CHUNK // layout.group):
                    xs = [b.gep(row, [b.load(at)]) for row in inputs]
                    self._group((block, head), (b.gep(block, [offset]), fields), group, xs, totals)
                    b.store(b.add(b.load(at), I64(layout.row_words() * layout.group // CHUNK)), at)
                latch = b.block
            keep_rolled(b, latch)
        return [list(map(b.load, line)) for line in totals]

    def _group(
        self, block: Record, chunk: Record, group: int, xs: list[ir.Value], totals: list[Line]
    ) -> None:
        b, multiply = self.b, self._floats if self.layout.code == "fp8" else self._integers
        sums = multiply(chunk, group, xs)
        scales = self._factors(block, chunk, group, "scales")
        for line, own in zip(totals, sums, strict=True):
            for total, value, scale in zip(line, own, scales, strict=True):
                b.store(emit_fma(b, value, scale, b.load(total)), total)
        if self.layout.mins:
            mins = self._factors(block, chunk, group, "mins")
            for line, x in zip(totals, xs, strict=True):
                row_sum = self._word(x, self.layout.code_words + SUM)
                for total, low in zip(line, mins, strict=True):
                    b.store(emit_fma(b, b.fneg(low), row_sum, b.load(total)), total)

    def _integers(self, chunk: Record, group: int, xs: list[ir.Value]) -> list[Line]:
        layout, steps = self.layout, self.layout.group // 4
        # Each step's codes are unpacked only when it is reached, or they would be spilled.
        lines = (
            (step, [self._codes(chunk, 2 * (group * steps + step) + half) for half in range(2)])
            for step in range(steps)
        )
        multiply = self._pairs if layout.wide_rows else self._runs if SHORT_SUMS else self._fours
        return list(map(self._scaled, multiply(lines, xs), xs))

    def _scaled(self, sums: Line, x: ir.Value) -> Line:
        b, floats = self.b, [self.b.bitcast(bits, FLOATS) for bits in sums]
        scale, offset = (self._word(x, self.layout.code_words + at) for at in (SCALE, OFFSET))
        if not EXTENSION:  # such a CPU may round a product before it adds
            return [b.fmul(b.fsub(each, constant(each, ORIGIN)), scale) for each in floats]
        return [emit_fma(b, each, scale, offset) for each in floats]

    def _start(self, x: ir.Value) -> Line:
        return [self._word(x, self.layout.code_words + START, I32)] * 2

    def _fours(self, lines: Steps, xs: list[ir.Value]) -> list[Line]:
        """One instruction adds four products to a word."""
        b, sums = self.b, list(map(self._start, xs))
        for step, line in lines:
            if SIGNED and self.layout.code == "int8":
                line = [b.xor(codes, constant(codes, 0x80808080)) for codes in line]
            for x, own in zip(xs, sums, strict=True):
                four = self._word(x, step, I32)
                own[:] = (dot_bytes(b, s, w, four) for s, w in zip(own, line, strict=True))
        return sums

    def _runs(self, lines: Steps, xs: list[ir.Value]) -> list[Line]:
        """Products are summed in int16, for as many steps as cannot overflow it."""
        b, sums = self.b, [[WORDS(None)] * 2 for _ in xs]
        largest = max(FP4_TABLE) if self.layout.code == "fp4" else 2**self.layout.bits - 1
        run = 32767 // (2 * 127 * largest)
        for _ in range(0, self.layout.group // 4, run):
            shorts = [[SHORTS(None)] * 2 for _ in xs]
            for step, line in islice(lines, run):
                for x, own in zip(xs, shorts, strict=True):
                    four = self._word(x, step, I32)
                    own[:] = (add_byte_pairs(b, s, w, four) for s, w in zip(own, line, strict=True))
            for own, short in zip(sums, shorts, strict=True):
                own[:] = (b.add(s, sum_pairs(b, t)) for s, t in zip(own, short, strict=True))
        return [list(map(b.add, own, self._start(x))) for own, x in zip(sums, xs, strict=True)]

    def _pairs(self, lines: Steps, xs: list[ir.Value]) -> list[Line]:
        """Two products of whole bytes would overflow int16, so the factors are widened to it."""
        b, sums = self.b, list(map(self._start, xs))
        for step, line in lines:
            for odd in range(2):
                shorts = (b.bitcast(codes, SHORTS) for codes in line)
                wide = [
                    (b.lshr if odd else b.and_)(s, constant(s, 8 if odd else 255)) for s in shorts
                ]
                for x, own in zip(xs, sums, strict=True):
                    two = self._word(x, 2 * step + odd, I32)
                    own[:] = (
                        in_register(b, dot_pairs(b, s, w, two))
                        for s, w in zip(own, wide, strict=True)
                    )
        return sums

    def _codes(self, chunk: Record, vector: int) -> ir.Value:
        b, codes = self.b, WORDS(None)
        for low, width in self.layout.planes():
            stored, field = divmod(vector, 8 // width)
            words, shift = self._load(chunk, f"plane{low}", stored, WORDS), field * width - low
            words = (b.lshr if shift > 0 else b.shl)(words, constant(words, abs(shift)))
            codes = b.or_(codes, b.and_(words, constant(words, (2**width - 1 << low) * 0x01010101)))
        return look_up(b, FP4_TABLE, codes) if self.layout.code == "fp4" else codes

    def _floats(self, chunk: Record, group: int, xs: list[ir.Value]) -> list[Line]:
        b, steps = self.b, self.layout.group // FP8_STEPS
        multiply_add, sums = emit_dot if FP8_STEPS == 2 else emit_fma, [[ZERO] * 2 for _ in xs]
        for step in range(steps):
            line = [self._fp8(chunk, 2 * (group * steps + step) + half) for half in range(2)]
            for x, own in zip(xs, sums, strict=True):
                value = self._word(x, step)
                own[:] = (multiply_add(b, value, w, s) for s, w in zip(own, line, strict=True))
        return sums

    def _fp8(self, chunk: Record, vector: int) -> ir.Value:
        """In float32 or pairs of bfloat16. E4M3's bits, moved, are a float16 256 times smaller."""
        b, count = self.b, FP8_STEPS * LANES
        codes = self._load(chunk, "codes", vector, ir.VectorType(I8, count))
        bits = b.sext(codes, ir.VectorType(I16, count))
        bits = b.and_(b.shl(bits, constant(bits, 7)), constant(bits, 0xBF80))
        halves = b.bitcast(bits, ir.VectorType(ir.HalfType(), count))
        values = b.fpext(halves, ir.VectorType(FLOAT, count))
        if FP8_STEPS == 1:
            return values
        parts = b.bitcast(values, ir.VectorType(I16, 2 * count))
        upper = ir.VectorType(I32, count)(list(range(1, 2 * count, 2)))
        return b.shuffle_vector(parts, parts, upper)

    def _factors(self, block: Record, chunk: Record, group: int, name: str) -> Line:
        """A group's scales or mins."""
        b, line = self.b, [self._load(block, name, half, FLOATS) for half in range(2)]
        if f"sub{name}" not in (chunk[1].names or ()):
            return line
        element: Any = _ELEMENTS[chunk[1][f"sub{name}"].base.name]
        kind = ir.VectorType(ir.IntType(element.bitwidth), LANES)
        for half in range(2):
            factors = self._load(chunk, f"sub{name}", 2 * group + half, kind)
            line[half] = b.fmul(line[half], widen(b, element, factors))
        return line

    def _load(self, record: Record, field: str, index: int, kind: ir.Type) -> ir.Value:
        b, (address, fields) = self.b, record
        assert fields.fields
        start = b.bitcast(b.gep(address, [I64(fields.fields[field][1])]), kind.as_pointer())
        return b.load(b.gep(start, [I64(index)]), align=1)

    def _word(self, x: ir.Value, index: int, kind: ir.Type = FLOAT) -> ir.Value:
        b = self.b
        return broadcast(b, b.load(b.gep(b.bitcast(x, kind.as_pointer()), [I64(index)])))


@intrinsic
def times_quantized_panel(
    _: Any, layout: Any, x: Any, panel: Any, out: Any, add: Any, ahead: Any, bias: Any
) -> Any:
    """As `times_panel`, for a panel of [blocks, bytes] and rows that were prepared for it."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _QuantizedMatmul(layout.value, context, b, signature.args[1:], values[1:]).emit()

    return types.void(layout, x, panel, out, types.boolean, types.intp, bias), generate
