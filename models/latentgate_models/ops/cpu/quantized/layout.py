"""Where the bytes of a quantized panel are: one stream, in the order in which they are read.

A panel is blocks. A block is its scales, then chunks of CHUNK depth. A chunk is its groups'
subscales, then its codes. Each word of codes has four steps of depth of one column, so that one
instruction multiplies a vector of words by four numbers of a row.
"""

from typing import NamedTuple

import numpy as np

from latentgate_models.ops.cpu.quantized.instructions import SHORT_SUMS
from latentgate_models.ops.cpu.quantized.rows import AFTER_CODES
from latentgate_models.ops.cpu.tile import PANEL
from latentgate_models.ops.cpu.vector import HAS_BF16, LANES

CHUNK = 32
VECTORS = CHUNK // 4 * 2  # of a chunk's codes as bytes: for each four steps, the panel's two halves
FP8_STEPS = 2 if HAS_BF16 else 1  # of depth, side by side in FP8 codes


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    code: str
    group: int  # the depth that shares a scale: CHUNK, or half of it
    subscales: str  # their NumPy type if there are any, with uint16 for bfloat16
    mins: bool
    submins: bool

    @property
    def bits(self) -> int:
        return int(self.code[-1])

    @property
    def wide_rows(self) -> bool:
        """Whether a row's codes are held as int16."""
        return SHORT_SUMS and self.code == "int8"

    @property
    def code_words(self) -> int:
        """Of a row's group."""
        return self.group // (2 if self.wide_rows else 4)

    def planes(self) -> list[tuple[int, int]]:
        """Codes are split by their bits into planes: each one's lowest bit and its width.

        A plane's bytes hold the fields of consecutive vectors, the first at the low end.
        """
        return [(0, 4), (4, self.bits - 4)] if self.bits in (5, 6) else [(0, self.bits)]

    def chunk(self) -> np.dtype:
        by_group = CHUNK // self.group, PANEL
        fields: list[tuple[str, str, tuple[int, ...]]] = []
        if self.subscales:
            fields.append(("subscales", self.subscales, by_group))
        if self.submins:
            fields.append(("submins", "int8", by_group))
        if self.code == "fp8":
            return np.dtype([*fields, ("codes", "uint8", (CHUNK // FP8_STEPS, PANEL, FP8_STEPS))])
        for low, width in self.planes():
            fields.append((f"plane{low}", "uint32", (VECTORS * width // 8, LANES)))
        return np.dtype(fields)

    def block(self, chunks: int) -> np.dtype:
        floats = [(name, "float32", (PANEL,)) for name in ["scales", "mins"][: 1 + self.mins]]
        return np.dtype([*floats, ("chunks", self.chunk(), (chunks,))])

    def row_words(self) -> int:
        """What a row of activations takes for each chunk. See `rows`."""
        if self.code == "fp8":
            return CHUNK // FP8_STEPS
        return CHUNK // self.group * (self.code_words + AFTER_CODES)
