"""A weight's layout on the device. Codes take their own number of bits, and scales stay as stored.

A column's codes are consecutive, from the lowest bits of a byte up, and padded to whole tiles.
Codes of five or six bits are split: four are in `codes`, and the others in `high`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentgate_models.ops.formats import Quantized

TILE_K = 128  # of depth, at most, that a matmul takes at once


class Tensors(NamedTuple):
    """Those of `Quantized`. A plain weight has only `codes`, which are its values."""

    codes: Tensor
    high: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    subscales: Tensor | None = None
    mins: Tensor | None = None
    submins: Tensor | None = None


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    width: int  # columns, of each expert
    depth: int
    bits: int = 0  # of a code; 0 is a plain weight
    floating: bool = False  # the codes are E2M1 or E4M3
    zero: int = 0  # the zero point, unless there is one for each block
    block: int = 0  # these three are the depths that share a scale, a subscale and a submin
    group: int = 0
    min_group: int = 0
    run: int = 0  # codes that a thread unpacks at once, over which none of those changes
    padded: int = 0  # the depth of the codes


class Part(NamedTuple):
    """Columns of one format."""

    tensors: Tensors
    layout: Layout
    order: Tensor | None = None
    fp8_rows: bool = False  # its inputs are rounded to FP8 too, for the tensor cores

    def ordered(self, x: Tensor, chosen: Tensor | None) -> Tensor:
        """`x` in the order of the codes. Where experts differ in it, a row for each pair."""
        if self.order is None:
            return x
        if chosen is None or self.order.ndim == 1:
            return x.index_select(1, self.order)
        x = x[:, None].expand(-1, len(chosen) // len(x), -1).flatten(0, 1)
        return x.gather(1, self.order[chosen])


class PackedMatrix(NamedTuple):
    parts: tuple[Part, ...]
    shape: torch.Size


Weight = tuple[Tensor | PackedMatrix, Tensor | None]  # with its bias


def placed_parts(matrix: Tensor | PackedMatrix) -> list[tuple[Part, slice]]:
    """Each with its columns."""
    parts, first = [], 0
    for part in [plain_part(matrix)] if isinstance(matrix, Tensor) else matrix.parts:
        parts.append((part, slice(first, first + part.layout.width)))
        first += part.layout.width
    return parts


def plain_part(weight: Tensor) -> Part:
    return Part(Tensors(weight.contiguous()), Layout(*weight.shape[-2:]))


def quantized_part(weight: Quantized, device: torch.device, fp8_rows: bool) -> Part:
    """`fp8_rows` is granted to FP8 codes with one scale for each tile."""
    (width, depth), bits = weight.shape[-2:], weight.bits
    codes, high = pad(weight.codes.to(device), (0, -depth % TILE_K)), None
    if bits < 8:
        codes, high = (
            _in_bytes(codes & 15, 4),
            _in_bytes(codes >> 4, bits - 4) if bits > 4 else None,
        )
    zeros, zero = (weight.zeros, 0) if isinstance(weight.zeros, Tensor) else (None, weight.zeros)
    others = weight.scales, zeros, weight.subscales, weight.mins, weight.submins
    groups = (depth if t is None else depth // t.shape[-1] for t in others[2::2])
    sizes = min(weight.block, depth), next(groups), next(groups)
    constant = math.gcd(TILE_K, *(size for size in sizes if size < depth))
    run, padded = min(constant, 16 if bits == 8 else 32), depth + -depth % TILE_K
    only_scales = not zero and all(each is None for each in others[1:])
    moved: Any = (t if t is None else t.to(device).contiguous() for t in (codes, high, *others))
    return Part(
        Tensors(*moved),
        Layout(width, depth, bits, weight.code.startswith("fp"), zero, *sizes, run, padded),
        None if weight.order is None else weight.order.to(device, torch.long),
        fp8_rows and weight.code == "fp8" and only_scales and constant == TILE_K,
    )


def _in_bytes(fields: Tensor, bits: int) -> Tensor:
    while bits < 8:
        fields, bits = fields[..., ::2] | fields[..., 1::2] << bits, 2 * bits
    return fields
