"""Winograd's three matrices as SIMD code, and vectors to and from an image's channels.

A tile of outputs is Aᵀ [(G g Gᵀ) ∘ (Bᵀ d B)] A, for a filter g and the 6x6 inputs d. The points of
interpolation are 0, 1, -1, 2, -2 and infinity. Nothing here checks bounds: rows are whole vectors.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.tile import row_address
from latentgate_models.ops.cpu.vector import (
    FLOAT16,
    FLOATS,
    I64,
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_store,
)

TILE, POINTS = 4, 6  # outputs and inputs along a tile's side
MINUS_ONE = 2  # the point at which an input vanishes if it repeats as a, b, b, c, c, d
# An image in float16 holds its values over this, as SDXL's VAE passes that type's largest number.
# bfloat16 would move a pixel by up to 2 of 255.
HALF_UNIT = 256.0
HALVES = ir.VectorType(ir.HalfType(), LANES)


def _times(matrix: Sequence[Sequence[float]]) -> Any:
    """`function(source, target)`, which sets target = matrix @ source and skips the zeros."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        source, target = (
            context.make_array(kind)(context, b, value)
            for kind, value in zip(signature.args, values, strict=True)
        )
        sources = [row_address(b, source, I64(i)) for i in range(len(matrix[0]))]
        targets = [row_address(b, target, I64(i)) for i in range(len(matrix))]
        width = b.extract_value(source.shape, 1)
        with cgutils.for_range_slice(b, I64(0), width, I64(LANES)) as (at, _):
            rows = [emit_load(b, b.gep(address, [at]), None) for address in sources]
            for address, factors in zip(targets, matrix, strict=True):
                total = FLOATS([-0.0] * LANES)  # which LLVM knows to add nothing
                for factor, row in zip(factors, rows, strict=True):
                    if factor:
                        total = emit_fma(b, FLOATS([float(factor)] * LANES), row, total)
                emit_store(b, b.gep(address, [at]), total)

    return intrinsic(lambda _, source, target: (types.void(source, target), generate))


transform_input = _times(  # Bᵀ
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
transform_filter = _times(  # G
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
transform_output = _times(  # Aᵀ
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


@intrinsic
def read(_: Any, row: Any, at: Any) -> Any:
    """row[at : at + LANES], of float32 or float16."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        address = b.gep(context.make_array(row)(context, b, values[0]).data, [values[1]])
        if row.dtype != FLOAT16:
            return emit_load(b, address, None)
        halves = b.load(b.bitcast(address, HALVES.as_pointer()), align=2)
        return b.fmul(b.fpext(halves, FLOATS), FLOATS([HALF_UNIT] * LANES))

    return VECTOR(row, types.intp), generate


@intrinsic
def write(_: Any, row: Any, at: Any, x: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        address = b.gep(context.make_array(row)(context, b, values[0]).data, [values[1]])
        value = values[2]
        if row.dtype == FLOAT16:
            value = b.fptrunc(b.fmul(value, FLOATS([1 / HALF_UNIT] * LANES)), HALVES)
        emit_store(b, address, value)

    return types.void(row, types.intp, VECTOR), generate
