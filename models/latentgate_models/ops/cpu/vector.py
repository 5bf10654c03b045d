"""A Numba type for one SIMD register of float32, so that kernels state their order of summation.

Scalars mix freely with vectors. Loads and stores take a contiguous row and never pass its end.
A row of `PAIRS` holds two bfloat16 numbers in each word, and what is stored there is rounded.
`INT_PAIRS` is the same with int16.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

Array = Any  # as Numba sees it
Vector = Any

# Numba's own setting can name a lesser CPU than the host's.
FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx2" in FEATURES else 4
REGISTERS = 32 if LANES == 16 or binding.get_process_triple().startswith(("aarch", "arm")) else 16
HAS_BF16 = "+avx512bf16" in FEATURES

I16, I32, I64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
INFINITY, LOG2_E = np.float32(np.inf), np.float32(np.log2(np.e))
PAIRS, INT_PAIRS = PAIRED = types.int32, types.uint32
BFLOAT16, FLOAT16 = types.uint16, types.int16  # Numba has no 16-bit floats

# For a kernel's helpers. Kernels allocate nothing, so arrays need no reference counts.
helper = partial(
    numba.njit,
    _nrt=False,
    error_model="numpy",
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def broadcast(b: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    empty, first = ir.VectorType(scalar.type, lanes)(None), ir.VectorType(I32, lanes)(None)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, first)


def emit_fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def emit_dot(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """z + both products of each lane's pairs."""
    pairs = b.bitcast(x, WORDS), b.bitcast(y, WORDS)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, z, *pairs)


def _rounded(b: ir.IRBuilder, x: ir.Value, pairs: types.Type) -> ir.Value:
    if pairs == INT_PAIRS:  # adding 1.5 · 2²³ leaves the nearest integer in the low bits
        shifted = b.fadd(x, FLOATS([3 << 22] * LANES))
        return b.trunc(b.bitcast(shifted, WORDS), ir.VectorType(I16, LANES))
    return call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, LANES), x)


def _as_vector(context: Any, b: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    return value if kind == VECTOR else broadcast(b, context.cast(b, value, kind, types.float32))


def _lanewise(emit: Callable[..., ir.Value], *kinds: types.Type) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        return emit(b, *map(partial(_as_vector, context, b), values, kinds))

    return VECTOR(*kinds), generate


def _overload_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return _lanewise(getattr(ir.IRBuilder, instruction), x, y)

    overload(function)(lambda x, y: (lambda x, y: apply(x, y)) if VECTOR in (x, y) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, x: Any) -> Any:
    return _lanewise(lambda b, x: x, x)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x y + z"""
    return _lanewise(emit_fma, x, y, z)


@intrinsic
def if_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return _lanewise(
        lambda b, x, y, *sides: b.select(b.fcmp_ordered("<", x, y), *sides), x, y, then, otherwise
    )


@intrinsic
def if_bit(_: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """Lane i chooses by bit i of an integer."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        word = broadcast(b, context.cast(b, values[0], bits, types.int32))
        own = b.and_(word, WORDS([1 << lane for lane in range(LANES)]))
        sides = map(partial(_as_vector, context, b), values[1:], (then, otherwise))
        return b.select(b.icmp_unsigned("!=", own, WORDS([0] * LANES)), *sides)

    return VECTOR(bits, then, otherwise), generate


@intrinsic
def _as_exponent(_: Any, x: Any) -> Any:
    """The float whose exponent field is the low bits of `x`."""
    return _lanewise(
        lambda b, x: b.bitcast(b.shl(b.bitcast(x, WORDS), WORDS([23] * LANES)), FLOATS), x
    )


def _fold(combine: Callable[..., ir.Value]) -> Any:
    """Combine all lanes, in halves."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        [x], half = values, LANES // 2
        while half:
            x = combine(b, x, b.shuffle_vector(x, x, WORDS([i ^ half for i in range(LANES)])))
            half //= 2
        return b.extract_element(x, I32(0))

    return intrinsic(lambda _, x: (types.float32(VECTOR), generate))


total = _fold(ir.IRBuilder.fadd)
peak = _fold(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


def lanes_below(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return b.icmp_signed("<", WORDS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


def emit_load(
    b: ir.IRBuilder, address: ir.Value, beyond: ir.Value, mask: ir.Value | None = None
) -> ir.Value:
    address = b.bitcast(address, FLOATS.as_pointer())
    if mask is None:
        return b.load(address, align=4)
    return call(b, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), mask, beyond)


def emit_store(
    b: ir.IRBuilder, address: ir.Value, x: ir.Value, mask: ir.Value | None = None
) -> None:
    address = b.bitcast(address, x.type.as_pointer())
    if mask is None:
        b.store(x, address, align=2)
    else:
        name = f"llvm.masked.store.v{LANES}{x.type.element.intrinsic_name}.p0"
        call(b, name, ir.VoidType(), x, address, I32(2), mask)


def _window(
    context: Any, b: ir.IRBuilder, kind: Any, row: ir.Value, at: ir.Value, emit: Callable[..., Any]
) -> None:
    """Calls `emit` with the address of the row's number `at`, and a mask where the row ends."""
    array = context.make_array(kind)(context, b, row)
    data, length = array.data, b.extract_value(array.shape, 0)
    if kind.dtype in PAIRED:
        data, length = b.bitcast(data, I16.as_pointer()), b.add(length, length)
    address, fits = b.gep(data, [at]), b.icmp_signed("<=", at, b.sub(length, I64(LANES)))
    with b.if_else(fits, likely=True) as (whole, part):
        with whole:
            emit(address, None)
        with part:
            emit(address, lanes_below(b, b.sub(length, at)))


@intrinsic
def load(_: Any, row: Any, at: Any, beyond: Any) -> Any:
    """row[at : at + LANES], with `beyond` in the lanes past its end."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        result, rest = cgutils.alloca_once(b, FLOATS), _as_vector(context, b, values[2], beyond)

        def emit(address: ir.Value, mask: ir.Value | None) -> None:
            b.store(emit_load(b, address, rest, mask), result)

        _window(context, b, row, values[0], values[1], emit)
        return b.load(result)

    return VECTOR(row, types.intp, beyond), generate


@intrinsic
def store(_: Any, row: Any, at: Any, x: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        value = _as_vector(context, b, values[2], x)
        value = _rounded(b, value, row.dtype) if row.dtype in PAIRED else value
        _window(context, b, row, values[0], values[1], lambda to, m: emit_store(b, to, value, m))

    return types.void(row, types.intp, x), generate


@intrinsic
def store_across(_: Any, line: Any, at: Any, x: Any, second: Any) -> Any:
    """Gives each whole word from `at` on one lane. In pairs, a first number clears the second."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        address = b.gep(context.make_array(line)(context, b, values[0]).data, [values[1]])
        value = values[2]
        if line.dtype in PAIRED:
            old, new = (
                b.bitcast(emit_load(b, address, None), WORDS),
                b.zext(_rounded(b, value, line.dtype), WORDS),
            )
            both = b.or_(b.and_(old, WORDS([65535] * LANES)), b.shl(new, WORDS([16] * LANES)))
            value = b.select(values[3], both, new)
        emit_store(b, address, value)

    return types.void(line, types.intp, VECTOR, types.boolean), generate


@intrinsic
def two_vectors(_: Any, row: Any, at: Any) -> Any:
    """The row's 2 LANES numbers from `at` on, which it must have. Their loads need no checks."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        part, shift = context.make_array(row)(context, b, values[0]), int(row.dtype in PAIRED)
        part.data = b.gep(part.data, [b.lshr(values[1], I64(shift))])
        part.shape = b.insert_value(part.shape, I64(2 * LANES >> shift), 0)
        return part._getvalue()

    return row(row, types.intp), generate


@intrinsic
def per_word(_: Any, array: Any) -> Any:
    """How many numbers each element holds."""
    return types.intp(array), lambda *_: I64(2 if array.dtype in PAIRED else 1)


@helper
def exp2(x: Vector) -> Vector:
    """For x up to 127: within 3e-7, exactly 1 at 0, and 0 below -86, so no product is denormal."""
    # Adding 1.5 · 2²³ rounds to an integer n, and leaves n + 127 in the low bits.
    shifted = x + (12582912 + 127)
    r = x - (shifted - (12582912 + 127))
    series = fma(fma(r, 0.0013264727, 0.009671513), r, 0.055507336)
    series = fma(fma(fma(series, r, 0.24022242), r, 0.693147), r, 1)
    return if_less(x, -86, 0, series * _as_exponent(shifted))


@helper
def exp(x: Vector) -> Vector:
    return exp2(if_less(80, x, 80, x) * LOG2_E)


@helper
def largest(row: Array) -> np.float32:
    """Ignores NaN."""
    even = odd = splat(-INFINITY)  # two chains, to hide each one's latency
    for i in range(0, len(row), 2 * LANES):
        x, y = load(row, i, -INFINITY), load(row, i + LANES, -INFINITY)
        even, odd = if_less(even, x, x, even), if_less(odd, y, y, odd)
    return peak(if_less(even, odd, odd, even))


@helper
def exponentiate(row: Array, origin: float, rate: float, out: Array) -> np.float32:
    """out = exp((row - origin) rate). Returns its sum."""
    sums = splat(0)
    for i in range(0, len(row), LANES):
        x = exp((load(row, i, -INFINITY) - origin) * rate)
        store(out, i, x)
        sums = sums + x
    return total(sums)


@helper
def scale(row: Array, factor: float, out: Array) -> None:
    for i in range(0, len(out) * per_word(out), LANES):
        store(out, i, load(row, i, 0) * factor)
