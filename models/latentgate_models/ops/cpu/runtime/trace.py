"""Records a forward pass that mixes kernels with torch's operations, as a CUDA graph would.

A replay runs none of the pass's Python. Kernel calls that follow each other are one `Program`,
views cost nothing, and each other operation writes to where its result first was.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from latentgate_models.ops.cpu.runtime.compiler import Argument
from latentgate_models.ops.cpu.runtime.program import Program

TRACES = 64  # that are kept
aten = torch.ops.aten
ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty


class Tracer:
    """A key's first pass is only run: it may fill caches, and many keys never come again."""

    def __init__(self, run: Callable[[Program], None]) -> None:
        self._run, self._buffers = run, Buffers()
        self.traces: dict[Hashable, Trace | None] = {}  # the least recently used first
        self.recording: Trace | None = None

    def run(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        if key not in self.traces:
            result = forward()
            self.traces[key] = None
            if len(self.traces) > TRACES:
                del self.traces[next(iter(self.traces))]
            return result
        if trace := self.traces.pop(key):
            self.traces[key] = trace
            return trace.replay() if trace.replayable else forward()
        trace = self.recording = Trace(self._buffers, self._run)
        try:
            result = trace.record(forward)
        finally:
            self.recording = None
        self.traces[key] = trace
        return result


class Buffers:
    """The memory of all traces. A buffer is reused as soon as the pass drops its tensor, so a
    trace needs no more than the pass did."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def copy(self, tensor: Tensor) -> Tensor:
        size = 1 << max(tensor.untyped_storage().nbytes() - 1, 63).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # it lives as long as any view of the copy
        weakref.finalize(loan, free.append, buffer).atexit = False
        return _laid_over(torch.from_numpy(loan), tensor).copy_(tensor)

    def aliases(self, values: Any) -> Any:
        """The same memory, in tensors that do not keep it from being reused."""

        def alias(tensor: Tensor) -> Tensor:
            buffer = self._buffers.get(_address(tensor))
            return tensor if buffer is None else _laid_over(buffer, tensor)

        return tree_map_only(Tensor, alias, values)


class Trace(TorchDispatchMode):
    def __init__(self, buffers: Buffers, run: Callable[[Program], None]) -> None:
        super().__init__()
        self._buffers, self._run = buffers, run
        self._calls: list[Callable[[], Any]] = []
        self._program: Program | None = None  # the last call, while kernels can join it
        self.replayable = True  # until Python reads a tensor's values, or a shape depends on them

    def record(self, forward: Callable[[], Tensor]) -> Tensor:
        """It also runs `forward`."""
        with self, _WatchReads(self):
            result = forward()
        self._result: Tensor = self._buffers.aliases(result)
        return self._result

    def replay(self) -> Tensor:
        for call in self._calls:
            call()
        return self._result

    def add_kernel(self, kernel: Callable[..., None], tasks: int, *arguments: Argument) -> None:
        if self._program is None:
            self._program = Program()
            self._calls.append(partial(self._run, self._program))
        with _disable_current_modes():
            self._program.add(kernel, tasks, *self._buffers.aliases(arguments))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the compiler would be imported

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if _depends_on_values(func, args):
            self.replayable = False
        if func is aten.lift_fresh.default:  # a constant, which the pass may go on to change
            func, result = aten.clone.default, result.clone()
        elif func._schema.is_mutable:
            if torch.Tag.inplace_view not in func.tags:
                args, kwargs = self._buffers.aliases((args, kwargs))
                self._add(partial(func, *args, **kwargs))
            return result
        elif {*map(_address, outputs)} <= {*map(_address, inputs)}:  # views, or no tensor at all
            return result
        result = tree_map_only(Tensor, self._buffers.copy, result)
        if func.overloadpacket not in ALLOCATIONS:
            args, kwargs, targets = self._buffers.aliases((args, kwargs, _tensors(result)))
            self._add(partial(_compute, partial(func, *args, **kwargs), targets))
        return result

    def _add(self, call: Callable[[], Any]) -> None:
        self._calls.append(call)
        self._program = None


class _WatchReads(TorchFunctionMode):
    """`tolist` does not go through torch's dispatcher."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist:
            self._trace.replayable = False
        return func(*args, **kwargs or {})


def _compute(function: Callable[[], Any], targets: list[Tensor]) -> None:
    if isinstance(result := function(), Tensor):
        targets[0].copy_(result)
    else:
        for target, each in zip(targets, _tensors(result), strict=True):
            target.copy_(each)


def _depends_on_values(func: Any, args: Any) -> bool:
    if func.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _laid_over(buffer: Tensor, like: Tensor) -> Tensor:
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.empty(0, dtype=like.dtype).set_(buffer.untyped_storage(), *layout)
