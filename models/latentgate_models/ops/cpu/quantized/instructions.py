"""The byte instructions of each CPU. They give the same results on all of them."""

from llvmlite import ir

from latentgate_models.ops.cpu.vector import FEATURES, I16, I32, LANES, call

I8 = ir.IntType(8)
_WANTED = {16: ["avx512vnni", "avx512bw"], 8: ["avxvnni", "avx2"], 4: ["dotprod"]}[LANES]
EXTENSION = next((name for name in _WANTED if f"+{name}" in FEATURES), "")
# Only VNNI multiplies whole unsigned bytes. Elsewhere, 8-bit codes are made signed first.
SIGNED = not EXTENSION.endswith("vnni")


def constant(like: ir.Value, value: int) -> ir.Value:
    return like.type([value] * like.type.count)


def dot_bytes(
    b: ir.IRBuilder,
    sums: ir.Value,
    codes: ir.Value,
    x: ir.Value,
    signed: bool,
    extension: str = EXTENSION,
) -> ir.Value:
    """sums + the four products of each word's bytes. Those of `x` are signed, and never -128."""
    words, lanes = sums.type, sums.type.count
    if extension.endswith("vnni"):
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, sums, codes, x)
    if not extension:
        for shift in range(0, 32, 8):
            both = (b.ashr(b.shl(v, constant(v, shift)), constant(v, 24)) for v in (codes, x))
            sums = b.add(sums, b.mul(*both))
        return sums
    codes, x = (b.bitcast(each, ir.VectorType(I8, 4 * lanes)) for each in (codes, x))
    if extension == "dotprod":
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, sums, codes, x)
    if signed:  # the codes' signs move to x
        signs = b.ashr(codes, constant(codes, 7))
        codes, x = (b.sub(b.xor(each, signs), signs) for each in (codes, x))
    bytes_to_pairs, pairs_to_words = {
        "avx2": ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        "avx512bw": ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[extension]
    pairs = call(b, f"llvm.x86.{bytes_to_pairs}", ir.VectorType(I16, 2 * lanes), codes, x)
    return b.add(sums, call(b, f"llvm.x86.{pairs_to_words}", words, pairs, constant(pairs, 1)))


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
