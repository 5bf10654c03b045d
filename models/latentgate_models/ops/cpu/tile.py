"""The loops of every matmul: rows times one panel, a tile of rows at a time.

A panel is [depth, PANEL], contiguous. It is widened to float32 in registers, so weights stay in
memory at their stored precision. Each sum runs in the order of depth, whatever the number of rows.
Where the rows and the panel both hold `PAIRS`, each step of depth is two, in one instruction.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.vector import (
    FLOAT,
    FLOATS,
    I32,
    I64,
    LANES,
    PAIRS,
    REGISTERS,
    WORDS,
    broadcast,
    call,
    emit_dot,
    emit_fma,
    emit_load,
    emit_store,
    lanes_below,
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
ZERO = FLOATS([0.0] * LANES)

binding.initialize_native_asmparser()  # for `_pinned_fma`

Line = list[ir.Value]  # PANEL numbers, as two vectors


def _widen(b: ir.IRBuilder, element: types.Type, address: ir.Value) -> Line:
    """One line of a panel: its halves or, for bfloat16, its even and odd columns."""
    if element == BFLOAT16:
        pairs = b.load(b.bitcast(address, WORDS.as_pointer()), align=2)
        even, odd = b.shl(pairs, WORDS([16] * LANES)), b.and_(pairs, WORDS([-65536] * LANES))
        return [b.bitcast(even, FLOATS), b.bitcast(odd, FLOATS)]
    stored, convert = {
        FLOAT16: (ir.HalfType(), b.fpext),
        types.int8: (ir.IntType(8), b.sitofp),
    }.get(element, (FLOAT, b.bitcast))
    halves = b.bitcast(address, ir.VectorType(stored, LANES).as_pointer())
    return [convert(b.load(b.gep(halves, [I64(i)]), align=1), FLOATS) for i in range(2)]


def _in_order(b: ir.IRBuilder, element: types.Type, sums: Line) -> Line:
    if element != BFLOAT16:
        return sums
    order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
    return [b.shuffle_vector(*sums, WORDS(half)) for half in (order[:LANES], order[LANES:])]


def _row(b: ir.IRBuilder, array: Any, row: ir.Value) -> ir.Value:
    offset = b.mul(b.extract_value(array.strides, 0), row)
    return b.bitcast(b.gep(b.bitcast(array.data, BYTES), [offset]), FLOAT.as_pointer())


def _opaque(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Keeps it in a register. LLVM would work each row's out from the last's, at every step."""
    return b.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)


def _pinned_fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """In place and in order. Among additions, LLVM would move the sums between registers."""
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return b.asm(signature, "vfmadd231ps $1, $2, $0", "=v,v,v,0", [x, y, z], True)


def _prefetch(b: ir.IRBuilder, address: ir.Value, size: int, to_write: bool = False) -> None:
    for offset in range(0, size, 64):  # each cache line
        line = b.gep(b.bitcast(address, BYTES), [I64(offset)])
        call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(3), I32(1))


def _keep_rolled(b: ir.IRBuilder, latch: ir.Block) -> None:
    """Unrolled, the loop spills its sums. A loop's metadata must start with itself."""
    option = b.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(b.module, [], str(len(b.module.metadata)))
    loop.operands = loop, option
    latch.terminator.set_metadata("llvm.loop", loop)


class _Matmul:
    """Emits one call of `times_panel`."""

    def __init__(self, context: Any, b: ir.IRBuilder, signature: Any, values: list[Any]) -> None:
        for i, kind in enumerate(signature.args):
            if isinstance(kind, types.Array):
                values[i] = context.make_array(kind)(context, b, values[i])
            elif kind == types.none:
                values[i] = None
        self.x, self.panel, self.out, self.add, ahead, self.affine, self.terms = values
        self.b, self.element = b, signature.args[1].dtype
        self.rows, self.depth = cgutils.unpack_tuple(b, self.x.shape)
        self.soon = cgutils.alloca_once_value(b, b.inttoptr(ahead, BYTES))
        self.line_bytes = PANEL * self.element.bitwidth // 8
        # At this many bytes a step, each tile fetches its part. No rows count as endless ones.
        tiles = b.add(b.udiv(b.sub(self.rows, I64(1)), I64(TILE_ROWS)), I64(1))
        self.pace = b.add(b.udiv(I64(self.line_bytes - 1), tiles), I64(1))

    def emit(self) -> None:
        b = self.b
        done = cgutils.alloca_once_value(b, I64(0))
        again, end = b.append_basic_block(), b.append_basic_block()
        b.branch(again)
        b.position_at_end(again)
        first = b.load(done)
        left = b.sub(self.rows, first)
        # The last two tiles split their rows evenly, since a very small one waits on its own sums.
        half = call(b, "llvm.smin.i64", I64, b.lshr(left, I64(1)), I64(TILE_ROWS))
        switch = b.switch(b.select(b.icmp_signed(">", left, I64(TILE_ROWS)), half, left), end)
        for count in range(1, TILE_ROWS + 1):
            switch.add_case(I64(count), block := b.append_basic_block())
            b.position_at_end(block)
            rows = [b.add(first, I64(row)) for row in range(count)]
            if self.affine:
                self._layer_tile(rows)
            else:
                self._write(rows, self._sums(rows))
            b.store(b.add(first, I64(count)), done)
            b.branch(again)
        b.position_at_end(end)

    def _sums(self, rows: list[ir.Value]) -> list[Line]:
        b = self.b
        inputs = [_opaque(b, _row(b, self.x, row)) for row in rows]
        sums = [[cgutils.alloca_once_value(b, ZERO) for _ in range(2)] for _ in rows]
        multiply_add: Callable[..., ir.Value] = emit_dot if self.element == PAIRS else emit_fma
        iteration = [[0]]  # the steps of depth in each multiplication of one iteration
        if self.terms:
            multiply_add, iteration = _pinned_fma, [[0, 1], [2], [3]]
        with cgutils.for_range_slice(b, I64(0), self.depth, I64(iteration[-1][-1] + 1)) as (
            start,
            _,
        ):
            for steps in iteration:
                ks = [b.add(start, I64(step)) for step in steps]
                lines = [self._line(k) for k in ks]
                for source, totals in zip(inputs, sums, strict=True):
                    xs = [broadcast(b, b.load(b.gep(source, [k]))) for k in ks]
                    for total, *ws in zip(totals, *lines, strict=True):
                        factors = map(b.fadd, xs, reversed(ws)) if len(ks) == 2 else xs + ws
                        b.store(multiply_add(b, *factors, b.load(total)), total)
            latch = b.block
        _keep_rolled(b, latch)
        return [_in_order(b, self.element, list(map(b.load, totals))) for totals in sums]

    def _line(self, k: ir.Value) -> Line:
        b, soon = self.b, self.b.load(self.soon)
        _prefetch(b, soon, self.line_bytes)
        b.store(b.gep(soon, [self.pace]), self.soon)
        return _widen(b, self.element, b.gep(self.panel.data, [b.mul(k, I64(PANEL))]))

    def _layer_tile(self, rows: list[ir.Value]) -> None:
        b = self.b
        for row in rows:  # a layer's output is too large to be in the cache
            _prefetch(b, _row(b, self.out, row), 4 * PANEL, to_write=True)
        sums = self._sums(rows)
        affine = [_widen(b, types.float32, _row(b, self.affine, I64(i))) for i in range(3)]
        for row, line in zip(rows, sums, strict=True):
            for half, (scale, bias, correction) in enumerate(zip(*affine, strict=True)):
                if self.terms:
                    terms = (b.gep(_row(b, self.terms, row), [I64(i)]) for i in range(2))
                    own_correction, own_scale = (broadcast(b, b.load(term)) for term in terms)
                    line[half] = b.fmul(
                        b.fsub(line[half], b.fadd(own_correction, correction)), own_scale
                    )
                line[half] = emit_fma(b, line[half], scale, bias)
        columns = b.extract_value(self.out.shape, 1)
        with b.if_else(b.icmp_signed(">=", columns, I64(PANEL)), likely=True) as (whole, part):
            with whole:
                self._write(rows, sums)
            with part:
                masks = [lanes_below(b, b.sub(columns, I64(at))) for at in (0, LANES)]
                self._write(rows, sums, masks)

    def _write(self, rows: list[ir.Value], sums: list[Line], masks: Line | None = None) -> None:
        b = self.b
        places = [
            (b.gep(_row(b, self.out, row), [I64(half * LANES)]), value, masks and masks[half])
            for row, line in zip(rows, sums, strict=True)
            for half, value in enumerate(line)
        ]
        with b.if_else(self.add) as (adding, setting):
            with adding:
                olds = [emit_load(b, address, ZERO, mask) for address, _, mask in places]
                for old, (address, value, mask) in zip(olds, places, strict=True):
                    emit_store(b, address, b.fadd(old, value), mask)
            with setting:
                for place in places:
                    emit_store(b, *place)


@intrinsic
def times_panel(
    _: Any, x: Any, panel: Any, out: Any, add: Any, ahead: Any, affine: Any, terms: Any
) -> Any:
    """out[rows, :PANEL] = x[rows, depth] @ panel[:depth], added to `out` if `add`.

    Meanwhile it prefetches as many bytes as it reads of the panel, from the address `ahead`.
    `affine` and `terms` are as in `matmul.linear`, or None. With `affine`, `out` may be narrower.
    """

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _Matmul(context, b, signature, list(values)).emit()

    return types.void(x, panel, out, types.boolean, types.intp, affine, terms), generate
