"""The loops of every matmul: rows times one panel, a tile of rows at a time.

A panel is [depth, PANEL], contiguous. It is widened to float32 in registers, so weights stay in
memory at their stored precision. Each sum runs in the order of depth, whatever the number of rows.
Where the rows and the panel both hold `PAIRS`, each step of depth is two, in one instruction.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.vector import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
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
AHEAD = 8192  # bytes by which a lone tile prefetches

BYTES = ir.IntType(8).as_pointer()
ZERO = FLOATS([0.0] * LANES)

binding.initialize_native_asmparser()  # for `_opaque`

Line = list[ir.Value]  # PANEL numbers, as two vectors


def _widen(b: ir.IRBuilder, element: types.Type, address: ir.Value) -> Line:
    """One line of a panel: its halves or, for bfloat16, its even and odd columns."""
    if element == BFLOAT16:
        pairs = b.load(b.bitcast(address, WORDS.as_pointer()), align=2)
        even, odd = b.shl(pairs, WORDS([16] * LANES)), b.and_(pairs, WORDS([-65536] * LANES))
        return [b.bitcast(even, FLOATS), b.bitcast(odd, FLOATS)]
    stored, convert = (ir.HalfType(), b.fpext) if element == FLOAT16 else (FLOAT, b.bitcast)
    halves = b.bitcast(address, ir.VectorType(stored, LANES).as_pointer())
    return [convert(b.load(b.gep(halves, [I64(i)]), align=1), FLOATS) for i in range(2)]


def _in_order(b: ir.IRBuilder, element: types.Type, sums: Line) -> Line:
    if element != BFLOAT16:
        return sums
    order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
    return [b.shuffle_vector(*sums, WORDS(half)) for half in (order[:LANES], order[LANES:])]


def row_address(b: ir.IRBuilder, array: Any, row: ir.Value) -> ir.Value:
    offset = b.mul(b.extract_value(array.strides, 0), row)
    return b.bitcast(b.gep(b.bitcast(array.data, BYTES), [offset]), FLOAT.as_pointer())


def _opaque(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Keeps it in a register. LLVM would work each row's out from the last's, at every step."""
    return b.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)


def _prefetch(b: ir.IRBuilder, address: ir.Value, size: int, to_write: bool = False) -> None:
    for offset in range(0, size, 64):  # each cache line
        line = b.gep(b.bitcast(address, BYTES), [I64(offset)])
        call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(3), I32(1))


@intrinsic
def prefetch_line(_: Any, address: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        _prefetch(b, b.inttoptr(values[0], BYTES), 64)

    return types.void(types.intp), generate


def keep_rolled(b: ir.IRBuilder, latch: ir.Block) -> None:
    """Unrolled, the loop spills its sums. A loop's metadata must start with itself."""
    option = b.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(b.module, [], str(len(b.module.metadata)))
    loop.operands = loop, option
    latch.terminator.set_metadata("llvm.loop", loop)


class Matmul:
    """Emits one call of `times_panel`."""

    tile_rows = TILE_ROWS

    def __init__(
        self, context: Any, b: ir.IRBuilder, kinds: Sequence[Any], arguments: Sequence[Any]
    ) -> None:
        values = list(arguments)
        for i, kind in enumerate(kinds):
            if isinstance(kind, types.Array):
                values[i] = context.make_array(kind)(context, b, values[i])
            elif kind == types.none:
                values[i] = None
        self.x, self.panel, self.out, self.add, ahead, self.bias = values
        self.b, self.element = b, kinds[1].dtype
        self.rows, self.depth = cgutils.unpack_tuple(b, self.x.shape)
        self.soon = cgutils.alloca_once_value(b, b.inttoptr(ahead, BYTES))
        # No rows count as endless ones.
        self.tiles = b.add(b.udiv(b.sub(self.rows, I64(1)), I64(self.tile_rows)), I64(1))

    def emit(self) -> None:
        b = self.b
        done = cgutils.alloca_once_value(b, I64(0))
        again, end = b.append_basic_block(), b.append_basic_block()
        b.branch(again)
        b.position_at_end(again)
        first = b.load(done)
        left = b.sub(self.rows, first)
        # The last two tiles split their rows evenly, since a very small one waits on its own sums.
        half = call(b, "llvm.smin.i64", I64, b.lshr(left, I64(1)), I64(self.tile_rows))
        switch = b.switch(b.select(b.icmp_signed(">", left, I64(self.tile_rows)), half, left), end)
        for count in range(1, self.tile_rows + 1):
            switch.add_case(I64(count), block := b.append_basic_block())
            b.position_at_end(block)
            rows = [b.add(first, I64(row)) for row in range(count)]
            if self.bias:
                self._layer_tile(rows)
            else:
                self._write(rows, self.sums(rows))
            b.store(b.add(first, I64(count)), done)
            b.branch(again)
        b.position_at_end(end)

    def sums(self, rows: list[ir.Value]) -> list[Line]:
        b, inputs = self.b, self.inputs(rows)
        sums = [[cgutils.alloca_once_value(b, ZERO) for _ in range(2)] for _ in rows]
        multiply_add = emit_dot if self.element == PAIRS else emit_fma
        with cgutils.for_range(b, self.depth) as loop:
            self.fetch_ahead(PANEL * self.element.bitwidth // 8)
            line = _widen(b, self.element, b.gep(self.panel.data, [b.mul(loop.index, I64(PANEL))]))
            for source, totals in zip(inputs, sums, strict=True):
                x = broadcast(b, b.load(b.gep(source, [loop.index])))
                for total, weights in zip(totals, line, strict=True):
                    b.store(multiply_add(b, x, weights, b.load(total)), total)
            latch = b.block
        keep_rolled(b, latch)
        return [_in_order(b, self.element, list(map(b.load, totals))) for totals in sums]

    def inputs(self, rows: list[ir.Value]) -> list[ir.Value]:
        return [_opaque(self.b, row_address(self.b, self.x, row)) for row in rows]

    def fetch_ahead(self, size: int) -> None:
        """For `size` bytes of the panel that a tile reads, it prefetches its part of as many."""
        b, soon = self.b, self.b.load(self.soon)
        _prefetch(b, soon, size)
        with b.goto_block(self.tiles.parent):  # outside the loops
            pace = b.add(b.udiv(I64(size - 1), self.tiles), I64(1))
        b.store(b.gep(soon, [pace]), self.soon)

    def _layer_tile(self, rows: list[ir.Value]) -> None:
        b = self.b
        for row in rows:  # a layer's output is too large to be in the cache
            _prefetch(b, row_address(b, self.out, row), 4 * PANEL, to_write=True)
        sums, bias = self.sums(rows), _widen(b, types.float32, self.bias.data)
        sums = [list(map(b.fadd, line, bias)) for line in sums]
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
            (
                b.gep(row_address(b, self.out, row), [I64(half * LANES)]),
                value,
                masks and masks[half],
            )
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
    _: Any, x: Any, panel: Any, out: Any, add: Any, ahead: Any, bias: Any, __: Any
) -> Any:
    """out[rows, :PANEL] = x[rows, depth] @ panel[:depth], added to `out` if `add`.

    Meanwhile it prefetches as many bytes as it reads of the panel, from the address `ahead`.
    With a `bias` of [PANEL] and not None, `out` may be narrower.
    """

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        Matmul(context, b, signature.args[:6], values[:6]).emit()

    return types.void(x, panel, out, types.boolean, types.intp, bias, __), generate
