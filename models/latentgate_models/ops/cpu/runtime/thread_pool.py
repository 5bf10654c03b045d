"""Runs a `Program` on all cores, in one call that does not hold the GIL.

A decoding step is hundreds of operations of some microseconds each, so neither Python nor a
fork and join of threads may come between them. Each thread takes its own range of an
operation's tasks and then steals what is left of the others'. A core that is busy with the gateway
therefore slows a step down without stopping it.
"""

import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from latentgate_models.ops.cpu.runtime.disk_cache import cached_on_disk
from latentgate_models.ops.cpu.runtime.program import Program
from latentgate_models.ops.cpu.vector import I64, helper

LINE = 16  # words between counters, so that no two share a cache line
TABLE, COUNTERS, RUN, INSIDE, AWAKE = range(0, 5 * LINE, LINE)  # the control words
SPINS, YIELDS = 2000, 1000  # how a wait escalates, before it sleeps

_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep: Any = types.ExternalFunction("usleep", types.int32(types.uint32))


def _word(b: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    return b.gep(b.inttoptr(base, I64.as_pointer()), [index])


@intrinsic
def _get(_: Any, base: Any, index: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        return b.load_atomic(_word(b, *values), "seq_cst", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _add(_: Any, base: Any, index: Any, amount: Any) -> Any:
    """Atomic. Returns the old value."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        return b.atomic_rmw("add", _word(b, *values[:2]), values[2], "seq_cst")

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def _call(_: Any, entry: Any, task: Any, thread: Any, args: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        function = ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()
        b.call(b.inttoptr(values[0], function), values[1:])

    return types.void(*[types.int64] * 4), generate


@helper
def _await(base: int, index: int, value: int) -> None:
    """Sleeping in the end frees this core for the thread that we wait for, if it lost its own."""
    tries = 0
    while _get(base, index) != value:
        tries += 1
        if tries > SPINS + YIELDS:
            _sleep(20)
        elif tries > SPINS:
            _yield()


@helper
def _work(control: int, thread: int, threads: int) -> None:
    table, counters = _get(control, TABLE), _get(control, COUNTERS)
    calls = _get(table, 0)
    for call in range(calls):
        entry, tasks = _get(table, 3 * call + 1), _get(table, 3 * call + 2)
        args = table + 8 * (1 + 3 * calls + _get(table, 3 * call + 3))
        finished, done = call * (threads + 1) * LINE, 0
        for offset in range(threads):
            owner = (thread + offset) % threads
            taken = finished + (1 + owner) * LINE
            start, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            while start + _get(counters, taken) < end:
                task = start + _add(counters, taken, 1)
                if task < end:
                    _call(entry, task, thread, args)
                    done += 1
        if done:
            _add(counters, finished, done)
        _await(counters, finished, tasks)


def _run_caller(control: np.ndarray, table: np.ndarray, counters: np.ndarray, threads: int) -> None:
    """The control word RUN is odd while workers may enter."""
    counters[::LINE] = 0
    control[TABLE], control[COUNTERS] = table.ctypes.data, counters.ctypes.data
    address = np.int64(control.ctypes.data)
    _add(address, RUN, 1)
    _work(address, 0, threads)
    _add(address, RUN, 1)
    _await(address, INSIDE, 0)


def _run_worker(control: np.ndarray, thread: int, threads: int) -> None:
    """Joins each run, and returns once none has come for about a millisecond."""
    address, joined, idle = np.int64(control.ctypes.data), 0, 0
    _add(address, AWAKE, 1)
    while idle < 3 * YIELDS:
        run = _get(address, RUN)
        if run % 2 and run != joined:
            _add(address, INSIDE, 1)
            if _get(address, RUN) == run:
                _work(address, thread, threads)
            _add(address, INSIDE, -1)
            joined, idle = run, 0
        else:
            _yield()
            idle += 1
    _add(address, AWAKE, -1)


with cached_on_disk() as on_disk:
    _run_caller, _run_worker = (
        numba.njit(cache=on_disk, nogil=True)(function) for function in (_run_caller, _run_worker)
    )


class ThreadPool:
    """The calling thread and `threads - 1` workers. It runs one program at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._control = np.zeros(5 * LINE, np.int64)
        self._counters, self._busy = np.empty(0, np.int64), False
        self._called, self._lock = threading.Condition(), threading.Lock()
        _run_worker(self._control, 0, threads)  # compiled here, not by every worker at once
        for thread in range(1, threads):
            threading.Thread(target=self._worker_loop, args=[thread], daemon=True).start()

    def run(self, program: Program) -> None:
        table = program.table()
        with self._lock:
            self._busy = True
            if self._control[AWAKE] < self.threads - 1:
                with self._called:
                    self._called.notify_all()
            if len(self._counters) < (size := table[0] * (self.threads + 1) * LINE):
                self._counters = np.empty(size, np.int64)
            try:
                _run_caller(self._control, table, self._counters[:size], self.threads)
            finally:
                self._busy = False

    def _worker_loop(self, thread: int) -> None:
        while True:
            with self._called:  # a call may have come while this worker was on its way here
                self._called.wait_for(lambda: self._busy)
            _run_worker(self._control, thread, self.threads)
