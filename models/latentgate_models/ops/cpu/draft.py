"""A 4-bit copy of a model's weights, which drafts tokens for the model itself."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from latentgate_models.cgroup import available_memory
from latentgate_models.ops.cpu.packing import Packed, Part
from latentgate_models.ops.cpu.quantized.packing import pack_quantized
from latentgate_models.ops.cpu.runtime.memory import Arena
from latentgate_models.ops.formats import Matrix, Quantized, concatenate, stack
from latentgate_models.ops.rounding import GROUP, round_weight

BITS = 4.5  # for a weight, with its scales
FEWEST_BYTES = 64 << 20  # of a model; a smaller one is read from the CPU's cache
LARGEST_SHARE = 0.6  # of the model's bytes; a larger copy saves less than verifying costs
MEMORY_SHARE = 1 / 3  # of what is available
SLICE = 1 << 18  # weights rounded at once, so that temporaries stay in the cache


class DraftWeights:
    """A weight is copied when a draft first multiplies by it, so an embedding table is not."""

    def __init__(self, threads: int) -> None:
        self.active = False
        self._threads, self._arena = threads, Arena()
        self._copies: dict[int, tuple[Packed, Packed]] = {}  # by the original's id, which is held
        self._model_bytes = self._copy_bytes = 0.0

    def count(self, weight: Packed) -> None:
        for part in weight.parts:
            self._model_bytes += part.nbytes
            self._copy_bytes += _copy_bytes(part, weight) or part.nbytes

    def worth_trying(self) -> bool:
        most = min(LARGEST_SHARE * self._model_bytes, MEMORY_SHARE * available_memory())
        return self._model_bytes >= FEWEST_BYTES and self._copy_bytes <= most

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.active = True
        try:
            yield
        finally:
            self.active = False

    def copy_of(self, weight: Packed) -> Packed:
        if id(weight) not in self._copies:
            parts = [self._round(p, weight) if _copy_bytes(p, weight) else p for p in weight.parts]
            self._copies[id(weight)] = weight, weight._replace(parts=parts)
        return self._copies[id(weight)][1]

    def _round(self, part: Part, weight: Packed) -> Part:
        columns, step = np.arange(part.columns.stop - part.columns.start), SLICE // weight.depth + 1

        def read(expert: int, start: int) -> Matrix:
            return round_weight(
                part.read(expert, columns[start : start + step], weight.depth), "int4"
            )

        starts = range(0, len(columns), step)
        with ThreadPoolExecutor(self._threads) as pool:
            experts = [pool.map(read, [e] * len(starts), starts) for e in range(len(part.bias))]
            rounded = stack([concatenate(list(slices)) for slices in experts])
        assert isinstance(rounded, Quantized)
        return part._replace(weights=pack_quantized(rounded, self._arena) or part.weights)


def _copy_bytes(part: Part, weight: Packed) -> float:
    """0 where the draft uses the part itself."""
    size = part.bias.numel() * weight.depth * BITS / 8
    return 0 if weight.exact or weight.depth % GROUP or size > LARGEST_SHARE * part.nbytes else size
