"""The inner loop of every matrix product: a few rows times one panel, with the sums in registers.

A panel is [depth, PANEL], contiguous. It is widened to float32 in registers, so weights stay in
memory at their stored precision. Each sum runs in the order of depth, whatever the number of rows.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.vector import (
    FLOAT,
    FLOATS,
    I32,
    I64,
    LANES,
    REGISTERS,
    WORDS,
    broadcast,
    call,
    emit_fma,
)

PANEL = 2 * LANES
TILE_ROWS = 8 if REGISTERS == 32 else 5  # two sums a row; more rows would spill their addresses

# Numba has no 16-bit floats, so kernels see them as integers.
BFLOAT16, FLOAT16 = types.uint16, types.int16
ELEMENTS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: types.float32,
    torch.int8: types.int8,
    torch.int32: types.int32,
}
BYTES = ir.IntType(8).as_pointer()


def _widen(b: ir.IRBuilder, element: types.Type, address: ir.Value) -> list[ir.Value]:
    """One line of a panel as two vectors: its halves or, for bfloat16, its even and odd columns."""
    if element == BFLOAT16:
        pairs = b.load(b.bitcast(address, WORDS.as_pointer()), align=2)
        even, odd = b.shl(pairs, WORDS([16] * LANES)), b.and_(pairs, WORDS([-65536] * LANES))
        return [b.bitcast(even, FLOATS), b.bitcast(odd, FLOATS)]
    stored, convert = {
        FLOAT16: (ir.HalfType(), b.fpext),
        types.int8: (ir.IntType(8), b.sitofp),
        types.float32: (FLOAT, b.bitcast),
    }[element]
    halves = b.bitcast(address, ir.VectorType(stored, LANES).as_pointer())
    return [convert(b.load(b.gep(halves, [I64(i)]), align=1), FLOATS) for i in range(2)]


def _in_order(b: ir.IRBuilder, element: types.Type, sums: list[ir.Value]) -> list[ir.Value]:
    if element != BFLOAT16:
        return sums
    order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
    return [b.shuffle_vector(*sums, WORDS(half)) for half in (order[:LANES], order[LANES:])]


@intrinsic
def tile(_: Any, x: Any, panel: Any, out: Any, add: Any, ahead: Any, pace: Any) -> Any:
    """out[rows, :PANEL] = x[rows, depth] @ panel[:depth], added to `out` if `add`.

    Meanwhile it prefetches from the address `ahead`, `pace` bytes for each step of depth.
    """

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        xs, lines, outs = (
            context.make_array(kind)(context, b, value)
            for kind, value in zip((x, panel, out), values[:3], strict=True)
        )
        adding, first, stride = values[3:]
        rows, depth = cgutils.unpack_tuple(b, xs.shape)
        zero = FLOATS([0.0] * LANES)

        def row_of(array: Any, row: int, kind: ir.Type) -> ir.Value:
            offset = b.mul(b.extract_value(array.strides, 0), I64(row))
            return b.bitcast(b.gep(b.bitcast(array.data, BYTES), [offset]), kind.as_pointer())

        def multiply(count: int) -> None:
            inputs = [row_of(xs, row, FLOAT) for row in range(count)]
            sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2)] for _ in range(count)]
            with cgutils.for_range(b, depth) as loop:
                k = loop.index
                for offset in range(0, PANEL * panel.dtype.bitwidth // 8, 64):  # each cache line
                    soon = b.gep(b.inttoptr(first, BYTES), [b.add(b.mul(k, stride), I64(offset))])
                    call(b, "llvm.prefetch.p0", ir.VoidType(), soon, I32(0), I32(2), I32(1))
                weights = _widen(b, panel.dtype, b.gep(lines.data, [b.mul(k, I64(PANEL))]))
                for source, pair in zip(inputs, sums, strict=True):
                    value = broadcast(b, b.load(b.gep(source, [k])))
                    for total, weight in zip(pair, weights, strict=True):
                        b.store(emit_fma(b, value, weight, b.load(total)), total)
            for row, pair in enumerate(sums):
                for half, total in enumerate(_in_order(b, panel.dtype, list(map(b.load, pair)))):
                    target = b.gep(row_of(outs, row, FLOATS), [I64(half)])
                    old = b.select(adding, b.load(target, align=4), zero)
                    b.store(b.fadd(old, total), target, align=4)

        end = b.append_basic_block()
        switch = b.switch(rows, end)
        for count in range(1, TILE_ROWS + 1):
            switch.add_case(I64(count), block := b.append_basic_block())
            b.position_at_end(block)
            multiply(count)
            b.branch(end)
        b.position_at_end(end)

    return types.void(x, panel, out, types.boolean, types.intp, types.intp), generate
