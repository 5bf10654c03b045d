"""Fashion-MNIST (Zalando Research, MIT licence), padded to 32 px and tinted."""

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

SIZE = 32
COLOURS = {
    "red": (1.0, 0.1, 0.1),
    "green": (0.1, 1.0, 0.2),
    "blue": (0.15, 0.35, 1.0),
    "yellow": (1.0, 1.0, 0.1),
    "purple": (0.7, 0.15, 1.0),
    "orange": (1.0, 0.55, 0.05),
    "white": (1.0, 1.0, 1.0),
}
# In the order of the data set's labels.
GARMENTS = (
    *("t-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
# No stage sees these pairs, so drawing them shows that colour and garment were learned apart.
HELD_OUT = (
    ("red", "coat"),
    ("green", "sneaker"),
    ("blue", "bag"),
    ("yellow", "trousers"),
    ("purple", "ankle boot"),
    ("orange", "dress"),
    ("white", "sandal"),
)

_SEEN = torch.tensor([[float((c, g) not in HELD_OUT) for c in COLOURS] for g in GARMENTS])
_TINTS = torch.tensor(list(COLOURS.values()))  # [colours, 3]


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # [batch, 3, 32, 32] in [-1, 1]
    colours: Tensor  # [batch]
    garments: Tensor  # [batch]


class Fashion:
    def __init__(self, folder: Path, split: Literal["train", "t10k"] = "train") -> None:
        images = _read(folder / f"{split}-images-idx3-ubyte.gz", header=16).view(-1, 1, 28, 28)
        self.greys = F.pad(images, (2, 2, 2, 2))  # [images, 1, 32, 32], bytes
        self.garments = _read(folder / f"{split}-labels-idx1-ubyte.gz", header=8).long()

    def __len__(self) -> int:
        return len(self.garments)

    def tinted(self, rows: Tensor) -> Batch:
        """These images, each in a random colour that is not held out for its garment."""
        garments = self.garments[rows]
        colours = torch.multinomial(_SEEN[garments], 1)[:, 0]
        pixels = self.greys[rows] / 255 * _TINTS[colours, :, None, None]
        return Batch(pixels * 2 - 1, colours, garments)

    def sample(self, size: int) -> Batch:
        return self.tinted(torch.randint(len(self), (size,)))


def _read(file: Path, header: int) -> Tensor:
    content = bytearray(gzip.decompress(file.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)
