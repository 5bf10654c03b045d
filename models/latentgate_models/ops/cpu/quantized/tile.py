"""Rows times one quantized panel: each group's products are summed, then scaled and added up."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.quantized.instructions import (
    I8,
    SIGNED,
    constant,
    dot_bytes,
    look_up,
)
from latentgate_models.ops.cpu.quantized.layout import CHUNK, FP8_STEPS, Layout
from latentgate_models.ops.cpu.quantized.rows import ORIGIN, START, SUM
from latentgate_models.ops.cpu.tile import ZERO, Line, Matmul, keep_rolled
from latentgate_models.ops.cpu.vector import (
    FLOAT,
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

TILE_ROWS = 6 if REGISTERS == 32 else 3  # four sums a row: the group's and the total
# Twice each E2M1 value is an integer, here with a zero point of 12.
FP4_TABLE = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
_STORED = {"int8": I8, "uint16": I16, "float16": ir.HalfType(), "float32": FLOAT}

Record = tuple[ir.Value, np.dtype]  # a block or a chunk: its address and its fields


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
                row_sum = self._word(x, self.layout.group // 4 + SUM)
                for total, low in zip(line, mins, strict=True):
                    b.store(emit_fma(b, b.fneg(low), row_sum, b.load(total)), total)

    def _integers(self, chunk: Record, group: int, xs: list[ir.Value]) -> list[Line]:
        b, steps = self.b, self.layout.group // 4
        signed = SIGNED and self.layout.code == "int8"
        sums = [[self._word(x, steps + START, I32)] * 2 for x in xs]
        for step in range(steps):
            line = [self._codes(chunk, 2 * (group * steps + step) + half) for half in range(2)]
            if signed:
                line = [b.xor(codes, constant(codes, 0x80808080)) for codes in line]
            for x, own in zip(xs, sums, strict=True):
                four = self._word(x, step, I32)
                own[:] = (dot_bytes(b, s, w, four, signed) for s, w in zip(own, line, strict=True))
        origins = [self._word(x, steps + ORIGIN) for x in xs]
        return [
            [b.fsub(b.bitcast(bits, FLOATS), origin) for bits in own]
            for own, origin in zip(sums, origins, strict=True)
        ]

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
        stored = _STORED[chunk[1][f"sub{name}"].base.name]
        for half in range(2):
            factors = self._load(
                chunk, f"sub{name}", 2 * group + half, ir.VectorType(stored, LANES)
            )
            if stored == I16:
                factors = b.bitcast(b.shl(b.zext(factors, WORDS), WORDS([16] * LANES)), FLOATS)
            elif stored != FLOAT:
                factors = (b.sitofp if stored == I8 else b.fpext)(factors, FLOATS)
            line[half] = b.fmul(line[half], factors)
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
