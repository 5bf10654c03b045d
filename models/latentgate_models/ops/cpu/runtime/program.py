"""A recorded list of kernel calls, as the table of numbers that `ThreadPool` runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentgate_models.ops.cpu.runtime.compiler import Argument, compiled, encode

Encodings = dict[int, Any]  # by an argument's id, with the argument, which keeps its memory ours


class Program:
    """Kernel calls in order, each with a number of tasks that may run side by side."""

    def __init__(self, shared: Encodings | None = None) -> None:
        self._shared = shared or {}
        self._calls: list[int] = []
        self._words: list[int] = []
        self._encoded: Encodings = {}
        self._table: np.ndarray | None = None

    def add(self, kernel: Callable[..., None], tasks: int, *arguments: Argument) -> None:
        kinds, offset = [], len(self._words)
        for argument in arguments:
            if not (known := self._encoded.get(key := id(argument))):
                known = self._encoded[key] = self._shared.get(key) or (*encode(argument), argument)
            kinds.append(known[0])
            self._words += known[1]
        self._calls += compiled(kernel, tuple(kinds)).address, tasks, offset

    def table(self) -> np.ndarray:
        """The number of calls; each one's (entry, tasks, offset of its words); then the words."""
        if self._table is None:
            self._table = np.array([len(self._calls) // 3, *self._calls, *self._words], np.int64)
        return self._table
