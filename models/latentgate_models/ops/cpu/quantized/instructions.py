"""The byte instructions of each CPU. They give the same results on all of them."""

from llvmlite import ir
from numba.core import types

from latentgate_models.ops.cpu.vector import (
    BFLOAT16,
    FEATURES,
    FLOAT,
    FLOAT16,
    I16,
    I32,
    LANES,
    call,
)

I8 = ir.IntType(8)
_WANTED = {16: ["avx512vnni", "avx512bw"], 8: ["avxvnni", "avx2"], 4: ["dotprod"]}[LANES]
EXTENSION = next((name for name in _WANTED if f"+{name}" in FEATURES), "")
SHORT_SUMS = EXTENSION in ("avx2", "avx512bw")  # these sum two bytes' products, into an int16
SIGNED = not EXTENSION.startswith("avx")  # 8-bit codes are made signed before they are multiplied
SHORTS = ir.VectorType(I16, 2 * LANES)


def constant(like: ir.Value, value: int) -> ir.Value:
    return like.type([value] * like.type.count)


def widen(b: ir.IRBuilder, element: types.Type, stored: ir.Value) -> ir.Value:
    """To float32, from a vector of one of a kernel's element types."""
    floats, words = (ir.VectorType(kind, stored.type.count) for kind in (FLOAT, I32))
    if element == BFLOAT16:
        return b.bitcast(b.shl(b.zext(stored, words), words([16] * words.count)), floats)
    if element == FLOAT16:
        return b.fpext(b.bitcast(stored, ir.VectorType(ir.HalfType(), floats.count)), floats)
    return b.sitofp(stored, floats) if element == types.int8 else b.bitcast(stored, floats)


def in_register(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """On x86. LLVM would put off a chain of integer sums, and spill what waits for them."""
    return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], True)


def dot_pairs(
    b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value, extension: str = ""
) -> ir.Value:
    """sums + the two products of each word's int16. Without VNNI, LLVM finds the instructions."""
    if extension.endswith("vnni"):
        operands = (b.bitcast(each, sums.type) for each in (x, y))
        return call(
            b, f"llvm.x86.avx512.vpdpwssd.{32 * sums.type.count}", sums.type, sums, *operands
        )
    count = 2 * sums.type.count
    wide, halves = ir.VectorType(I32, count), ir.VectorType(I16, count)
    products = b.mul(*(b.sext(b.bitcast(each, halves), wide) for each in (x, y)))
    even, odd = (sums.type(list(range(first, count, 2))) for first in range(2))
    return b.add(sums, b.add(*(b.shuffle_vector(products, products, i) for i in (even, odd))))


def dot_bytes(
    b: ir.IRBuilder, sums: ir.Value, codes: ir.Value, x: ir.Value, extension: str = EXTENSION
) -> ir.Value:
    """sums + the four products of each word's bytes. Those of `x` are signed, and never -128."""
    words = sums.type
    if extension.endswith("vnni"):
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * words.count}", words, sums, codes, x)
    if extension == "dotprod":
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, sums, *_bytes(b, codes, x))
    for shift in range(0, 32, 8):
        both = (b.ashr(b.shl(v, constant(v, shift)), constant(v, 24)) for v in (codes, x))
        sums = b.add(sums, b.mul(*both))
    return sums


def add_byte_pairs(b: ir.IRBuilder, shorts: ir.Value, codes: ir.Value, x: ir.Value) -> ir.Value:
    """With `SHORT_SUMS`: shorts + the two products of each one's bytes."""
    name = {16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}[shorts.type.count]
    products = call(b, f"llvm.x86.{name}", shorts.type, *_bytes(b, codes, x))
    return in_register(b, b.add(shorts, products))


def sum_pairs(b: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    """With `SHORT_SUMS`: each word's two int16, added up."""
    name = {16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[shorts.type.count]
    words = ir.VectorType(I32, shorts.type.count // 2)
    return call(b, f"llvm.x86.{name}", words, shorts, constant(shorts, 1))


def _bytes(b: ir.IRBuilder, *vectors: ir.Value) -> list[ir.Value]:
    return [b.bitcast(words, ir.VectorType(I8, 4 * words.type.count)) for words in vectors]


def look_up(
    b: ir.IRBuilder, table: list[int], codes: ir.Value, extension: str = EXTENSION
) -> ir.Value:
    """Replaces each byte of `codes` by one of 16."""
    kind = ir.VectorType(I8, 4 * codes.type.count)
    entries, indices = kind(table * (kind.count // 16)), b.bitcast(codes, kind)
    if extension:
        name = {64: "x86.avx512.pshuf.b.512", 32: "x86.avx2.pshuf.b", 16: "aarch64.neon.tbl1.v16i8"}
        return b.bitcast(call(b, f"llvm.{name[kind.count]}", kind, entries, indices), codes.type)
    found = entries
    for i in map(I32, range(kind.count)):
        entry = b.extract_element(entries, b.extract_element(indices, i))
        found = b.insert_element(found, entry, i)
    return b.bitcast(found, codes.type)
