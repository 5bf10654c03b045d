"""Rounds activations to int8. Each group of a row has its own scale, so no row affects another.

Integer products are added to the bits of the float32 `ORIGIN`, whose last place is 1. One fused
multiply-add then takes the origin away and applies the scale, so the sum needs no conversion.

A group's words are its codes; the bits to start from, which allow for the weights' zero point; the
scale; -`ORIGIN` times the scale; and the sum of its rounded values, for the weights' mins.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.quantized.instructions import I8, constant
from latentgate_models.ops.cpu.vector import FLOAT, I16, I32, I64, broadcast, call

START, SCALE, OFFSET, SUM, AFTER_CODES = range(5)  # words
ORIGIN, ORIGIN_BITS = 3 << 22, 0x4B400000
SMALLEST = 47 << 23  # 2⁻⁸⁰, as the bits of a group's largest size


def load_group(b: ir.IRBuilder, row: Any, at: ir.Value, size: int) -> ir.Value:
    """row[at : at + size] as it is stored, with zeros past its end."""
    kind, left = (
        ir.VectorType(row.data.type.pointee, size),
        b.sub(b.extract_value(row.shape, 0), at),
    )
    address, x = b.bitcast(b.gep(row.data, [at]), kind.as_pointer()), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", left, I64(size)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(address, align=1), x)
        with part:
            counts = broadcast(b, b.trunc(left, I32), size)
            inside = b.icmp_signed("<", counts.type(list(range(size))), counts)
            name = f"llvm.masked.load.v{size}{kind.element.intrinsic_name}.p0"
            b.store(call(b, name, kind, address, I32(1), inside, kind(None)), x)
    return b.load(x)


def _round_group(b: ir.IRBuilder, x: ir.Value, wide: bool, zero: ir.Value, out: ir.Value) -> None:
    count = x.type.count
    words = ir.VectorType(I32, count)
    sizes = b.and_(b.bitcast(x, words), words([0x7FFFFFFF] * count))  # NaN is the largest
    top = call(b, f"llvm.vector.reduce.umax.v{count}i32", I32, sizes)
    top = b.bitcast(call(b, "llvm.umax.i32", I32, top, I32(SMALLEST)), FLOAT)
    # Without its last two bits, its product with the origin is exact.
    scale = b.bitcast(b.and_(b.bitcast(b.fdiv(top, FLOAT(127)), I32), I32(~3)), FLOAT)
    shifted = b.fadd(b.fmul(x, broadcast(b, b.fdiv(FLOAT(1), scale), count)), constant(x, ORIGIN))
    codes = b.sub(b.bitcast(shifted, words), words([ORIGIN_BITS] * count))
    total = call(b, f"llvm.vector.reduce.add.v{count}i32", I32, codes)
    if wide:  # each four as a pair for the weights' even bytes, and one for the odd
        order = [at + i for at in range(0, count, 4) for i in (0, 2, 1, 3)]
        codes = b.shuffle_vector(codes, codes, words(order))
    narrow = b.trunc(codes, ir.VectorType(I16 if wide else I8, count))
    b.store(narrow, b.bitcast(out, narrow.type.as_pointer()), align=4)
    for place, word in {
        START: b.sub(I32(ORIGIN_BITS), b.mul(total, zero)),
        SCALE: scale,
        OFFSET: b.fmul(scale, FLOAT(-ORIGIN)),
        SUM: b.fmul(b.sitofp(total, FLOAT), scale),
    }.items():
        b.store(b.bitcast(word, I32), b.gep(out, [I64(count // (2 if wide else 4) + place)]))


@intrinsic
def round_row(_: Any, size: Any, row: Any, zero: Any, out: Any) -> Any:
    """Fills `out` as if zeros followed the row. The constant `size` is a group's (codes, words)."""
    group, code_words = size.value
    words, wide = I64(code_words + AFTER_CODES), code_words == group // 2

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        source = context.make_array(row)(context, b, values[1])
        target = context.make_array(out)(context, b, values[3])
        with cgutils.for_range(b, b.udiv(b.extract_value(target.shape, 0), words)) as loop:
            x = load_group(b, source, b.mul(loop.index, I64(group)), group)
            _round_group(b, x, wide, values[2], b.gep(target.data, [b.mul(loop.index, words)]))

    return types.void(size, row, types.int32, out), generate
