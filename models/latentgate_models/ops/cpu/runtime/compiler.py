"""Compiles a kernel for its arguments' types, behind one C signature, and caches it on disk.

A kernel is `kernel(task, thread, *arguments)`. Its arguments are tensors, numbers or None, and
reach it as an array of 64-bit words, so that a whole forward pass can be a table of numbers. A
tuple is a constant: the kernel is compiled for it, and intrinsics read it as their type's `value`.
"""

import ast
import inspect
import struct
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from latentgate_models.ops.cpu.runtime.disk_cache import cached_on_disk
from latentgate_models.ops.cpu.vector import BFLOAT16, FLOAT16, I64, helper

Argument = torch.Tensor | np.ndarray | int | float | tuple[Any, ...] | None
Kind = tuple[Any, int]  # element type and number of axes; (int, 0) and (float, 0) are scalars

_NUMPY = {np.dtype(name): getattr(torch, name) for name in ("float32", "int32", "uint32")}
_ELEMENTS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: types.float32,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.uint32: types.uint32,
}


class _Constant(types.Dummy):
    def __init__(self, value: tuple[Any, ...]) -> None:
        super().__init__(repr(value))
        self.value = value


register_model(_Constant)(models.OpaqueModel)


def encode(argument: Argument) -> tuple[Kind, tuple[int, ...]]:
    """An array's words are its address, shape and strides. Its last axis must be contiguous."""
    if isinstance(argument, torch.Tensor):
        size = argument.element_size()
        words = argument.data_ptr(), *argument.shape, *(step * size for step in argument.stride())
        return (argument.dtype, argument.ndim), words
    if isinstance(argument, np.ndarray):
        words = argument.ctypes.data, *argument.shape, *argument.strides
        return (_NUMPY[argument.dtype], argument.ndim), words
    if isinstance(argument, tuple):
        return (argument, 0), ()
    if isinstance(argument, float):
        return (float, 0), struct.unpack("q", struct.pack("d", argument))
    return ((None, 0), ()) if argument is None else ((int, 0), (argument,))


def _decoder(kinds: tuple[Kind, ...]) -> Any:
    scalars = {int: types.int64, float: types.float64, None: types.none}
    members: list[Any] = [
        types.Array(_ELEMENTS[e], axes, "A") if axes else scalars.get(e) or _Constant(e)
        for e, axes in kinds
    ]

    def generate(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        args = b.inttoptr(values[0], I64.as_pointer())
        words = (b.load(b.gep(args, [I64(i)])) for i in range(1 << 16))
        decoded = []
        for member in members:
            if hasattr(member, "ndim"):
                array = context.make_array(member)(context, b)
                data = b.inttoptr(next(words), array.data.type)
                shape, strides = ([next(words) for _ in range(member.ndim)] for _ in range(2))
                size = I64(member.dtype.bitwidth // 8)
                decoded.append(populate_array(array, data, shape, strides, size, None)._getvalue())
            elif isinstance(member, types.Dummy):
                decoded.append(context.get_dummy_value())
            else:
                decoded.append(b.bitcast(next(words), context.get_value_type(member)))
        return context.make_tuple(b, signature.return_type, decoded)

    return intrinsic(lambda _, args: (numba.types.Tuple(members)(args), generate))


_kernel: Any = None  # these two stand for the globals that each copy of `_entry` is given
_decode: Any = None


def _entry(task: int, thread: int, args: int) -> None:
    _kernel(task, thread, *_decode(args))


@cache
def _digest(module: str) -> str:
    """Of a module's source, and of all that it imports from its package, however indirectly."""
    package, sources, waiting = module.partition(".")[0], {}, [module]
    while waiting:
        name = waiting.pop()
        if name not in sources and name in sys.modules and name.partition(".")[0] == package:
            sources[name], imported = _read(name)
            waiting += imported
    return sha256(repr(sorted(sources.items())).encode()).hexdigest()


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's source, and the names that it imports."""
    source = Path(inspect.getfile(sys.modules[module])).read_bytes()
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
    return source, names


@cache
def compiled(kernel: Callable[..., None], kinds: tuple[Kind, ...]) -> Any:
    """Its `address` is that of `void entry(int64 task, int64 thread, int64 args)`."""
    # A closure would be simpler, but Numba never finds one in its cache again.
    scope = {"__name__": __name__, "_kernel": helper(kernel), "_decode": _decoder(kinds)}
    entry = FunctionType(_entry.__code__, scope)
    identity = repr((kernel.__module__, _digest(kernel.__module__), kinds))
    entry.__qualname__ = f"{kernel.__name__}_{sha256(identity.encode()).hexdigest()[:16]}"
    with cached_on_disk() as on_disk:
        return numba.cfunc("void(int64, int64, int64)", cache=on_disk, _nrt=False)(entry)
