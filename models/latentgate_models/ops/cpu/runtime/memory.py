"""Memory for the kernels."""

import math
import mmap
from collections.abc import Callable, Hashable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from latentgate_models.cgroup import available_memory
from latentgate_models.ops.cpu.runtime.compiler import encode
from latentgate_models.ops.cpu.runtime.program import Encodings

CHUNK = 64 << 20
VIEWS = 4096  # that a workspace keeps


class Arena:
    """Hands out memory that is never given back, on huge pages where the system has them.

    Streaming weights through 4 kB pages spends much of its time on address translation. Memory is
    only taken from the system when it is first written.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            if size > available_memory():  # the system would promise it, then kill
                raise MemoryError
            chunk = mmap.mmap(-1, max(size, CHUNK), mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with suppress(OSError):  # the kernel was built without them
                    chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(chunk, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class Workspace:
    """Named arrays that keep their address until they must grow, which calls `moved`."""

    def __init__(self, moved: Callable[[], None]) -> None:
        self._moved = moved
        self._buffers: dict[str, np.ndarray] = {}
        # Making a view and encoding it takes longer than a small kernel, so both are kept.
        self._views: dict[Hashable, np.ndarray] = {}
        self.encoded: Encodings = {}

    def whole(self, name: str, size: int, dtype: type = np.int32) -> np.ndarray:
        """At least `size` elements, starting on a cache line."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            buffer = torch.zeros(max(2 * size, 4096), dtype=torch.int32).numpy()
            self._buffers[name] = buffer.view(dtype)
            self._forget_views()
            self._moved()
        return self._buffers[name]

    def array(self, name: str, *shape: int, dtype: type = np.float32, gap: int = 0) -> np.ndarray:
        """With `gap` unused elements after each row."""
        if (view := self._views.get(key := (name, shape, gap))) is None:
            size = math.prod(spaced := (*shape[:-1], shape[-1] + gap))
            view = self.whole(name, size, dtype)[:size].reshape(spaced)[..., : shape[-1]]
            if len(self._views) == VIEWS:
                self._forget_views()
            self._views[key], self.encoded[id(view)] = view, (*encode(view), view)
        return view

    def hold(self, name: str, values: list[int]) -> np.ndarray:
        array = self.array(name, len(values), dtype=np.int32)
        array[:] = values
        return array

    def _forget_views(self) -> None:
        self._views.clear()
        self.encoded.clear()
