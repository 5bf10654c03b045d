"""A Numba type for one SIMD register of float32, so that kernels state their order of summation.

Scalars mix freely with vectors. Loads and stores take a contiguous row and never pass its end.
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
_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx2" in _FEATURES else 4
REGISTERS = 32 if LANES == 16 or binding.get_process_triple().startswith(("aarch", "arm")) else 16

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
INFINITY = np.float32(np.inf)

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


def broadcast(b: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, WORDS([0] * LANES))


def emit_fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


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


def _window(context: Any, b: ir.IRBuilder, kind: Any, row: ir.Value, at: ir.Value) -> Any:
    """The address of row[at], whether a whole vector fits there, and which lanes do."""
    array = context.make_array(kind)(context, b, row)
    left = b.trunc(b.sub(b.extract_value(array.shape, 0), at), I32)
    inside = b.icmp_signed("<", WORDS(list(range(LANES))), broadcast(b, left))
    address = b.bitcast(b.gep(array.data, [at]), FLOATS.as_pointer())
    return address, b.icmp_signed(">=", left, I32(LANES)), inside


@intrinsic
def load(_: Any, row: Any, at: Any, beyond: Any) -> Any:
    """row[at : at + LANES], with `beyond` in the lanes past its end."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        address, fits, inside = _window(context, b, row, *values[:2])
        result = cgutils.alloca_once(b, FLOATS)
        with b.if_else(fits, likely=True) as (whole, part):
            with whole:
                b.store(b.load(address, align=4), result)
            with part:
                rest = _as_vector(context, b, values[2], beyond)
                name = f"llvm.masked.load.v{LANES}f32.p0"
                b.store(call(b, name, FLOATS, address, I32(4), inside, rest), result)
        return b.load(result)

    return VECTOR(row, types.intp, beyond), generate


@intrinsic
def store(_: Any, row: Any, at: Any, x: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        address, fits, inside = _window(context, b, row, *values[:2])
        value = _as_vector(context, b, values[2], x)
        with b.if_else(fits, likely=True) as (whole, part):
            with whole:
                b.store(value, address, align=4)
            with part:
                name = f"llvm.masked.store.v{LANES}f32.p0"
                call(b, name, ir.VoidType(), value, address, I32(4), inside)

    return types.void(row, types.intp, x), generate


@helper
def exp(x: Vector) -> Vector:
    """Within 3e-7; exactly 1 at 0, and exactly 0 below -60, so that no product is denormal."""
    x = if_less(80, x, 80, x)
    # Adding 1.5 · 2²³ rounds to an integer n, and leaves n + 127 in the low bits.
    shifted = fma(x, 1.4426950408889634, 12582912 + 127)
    n = shifted - (12582912 + 127)
    r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, x))  # x - n ln 2
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 1 / 2), r, 1), r, 1)
    return if_less(x, -60, 0, series * _as_exponent(shifted))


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
    for i in range(0, len(out), LANES):
        store(out, i, load(row, i, 0) * factor)
