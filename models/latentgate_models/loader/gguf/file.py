"""A GGUF file's metadata and the places of its tensors, across the parts of a split file.

The `gguf` package's reader makes an array of every string, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from latentgate_models.loader.gguf.names import part_names

NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by value type
STRING, ARRAY = 8, 9


class Entry(NamedTuple):
    path: Path
    start: int
    shape: tuple[int, ...]  # slowest axis first, as in torch
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def blocks(self) -> Tensor:
        """[..., blocks, bytes of a block]"""
        data = torch.from_numpy(np.fromfile(self.path, np.uint8, self.size, offset=self.start))
        return data.view(*self.shape[:-1], -1, GGML_QUANT_SIZES[self.type][1])


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        parts = [self._read(path.with_name(name)) for name in part_names(path.name)]
        self.metadata = parts[0]
        count = self.metadata.get("split.count") or 1
        tensors = self.metadata.get("split.tensors.count", len(self.entries))
        if count != len(parts) or tensors != len(self.entries):
            raise ValueError(
                f"it is split into {count} parts of {tensors} tensors in all: "
                f"they must lie together, named like NAME-00001-of-{count:05}.gguf"
            )
        self.architecture: str = self.metadata.get("general.architecture", "")

    def _read(self, path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError(f"{path.name} is no GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                try:
                    metadata, entries = _parse(path, data)
                except (struct.error, KeyError, OverflowError, RecursionError):
                    raise ValueError(f"{path.name} is cut short or damaged") from None
                for name, entry in entries:
                    if entry.start + entry.size > len(data):
                        raise ValueError(f"{path.name} is cut short, within {name}")
                    if self.entries.setdefault(name, entry) is not entry:
                        raise ValueError(f"it holds {name} twice")
        return metadata


def _parse(path: Path, data: mmap.mmap) -> tuple[dict[str, Any], list[tuple[str, Entry]]]:
    def numbers(layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))

    def string() -> str:
        return data.read(*struct.unpack("<Q", data.read(8))).decode(errors="replace")

    def value(kind: int) -> Any:
        if kind != ARRAY:
            return string() if kind == STRING else numbers(NUMBERS[kind])[0]
        kind, count = numbers("IQ")
        if kind in NUMBERS:
            return list(numbers(f"{count}{NUMBERS[kind]}"))
        return [value(kind) for _ in range(count)]

    _, version, tensors, keys = numbers("4sIQQ")
    if version not in (2, 3):  # a big-endian file shows a large number
        raise ValueError(f"GGUF version {version} is not supported: 2 and 3 are, little-endian")
    metadata = {string(): value(*numbers("I")) for _ in range(keys)}
    table: list[Any] = [
        (string(), numbers(f"{numbers('I')[0]}Q"), *numbers("IQ")) for _ in range(tensors)
    ]
    start = data.tell() + -data.tell() % (metadata.get("general.alignment") or 32)
    entries = []
    for name, sizes, kind, offset in table:
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the GGML type {kind}, which is not supported")
        if not sizes or not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name} is damaged: its rows are not whole blocks")
        entries.append((name, Entry(path, start + offset, sizes[::-1], GGMLQuantizationType(kind))))
    return metadata, entries
