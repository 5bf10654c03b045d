"""The formats of weights: what loaders convert every layout to, and what `Ops.pack` takes.

A weight is [columns, depth] or [experts, columns, depth]: a column for each output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

Code = Literal["int4", "int5", "int6", "int8", "fp4", "fp8"]  # unsigned integers, E2M1 and E4M3
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BY_COLUMN = "codes", "scales", "zeros", "subscales", "mins", "submins"


@dataclass(frozen=True, eq=False)
class Quantized:
    """weight = (the codes' values - zeros) * (scales * subscales) - mins * submins

    Each tensor is [..., columns, n], and repeats along depth. A part that is None is left out.
    """

    code: Code
    codes: Tensor  # uint8, one for each weight
    block: int  # of depth; the last one may be shorter
    scales: Tensor  # floats, for each block
    zeros: Tensor | int = 0  # integers, for each block or for all
    subscales: Tensor | None = None  # int8 or floats, for each group: an equal part of a block
    mins: Tensor | None = None  # floats, for each block
    submins: Tensor | None = None  # int8, for each group
    order: Tensor | None = None  # [..., depth], the input that each place of depth multiplies

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return int(self.code[-1])

    def __getitem__(self, index: Any) -> "Quantized":
        """Some experts or columns, as of a tensor. Depth cannot be indexed."""
        order = self.order
        if order is not None and order.ndim > 1:
            order = order[index[0] if isinstance(index, tuple) else index]
        return replace(_combine([self], lambda tensors: tensors[0][index]), order=order)

    def dequantize(self) -> Tensor:
        if self.code == "fp8":
            weight = self.codes.view(torch.float8_e4m3fn).float()
        else:
            weight = E2M1[self.codes.int()] if self.code == "fp4" else self.codes.float()
        weight -= self._spread(self.zeros) if isinstance(self.zeros, Tensor) else self.zeros
        weight *= self._spread(self.scales, self.subscales)
        if self.mins is not None:
            weight -= self._spread(self.mins, self.submins)
        if self.order is None:
            return weight
        places = self.order.long().unsqueeze(-2).expand_as(weight)
        return torch.empty_like(weight).scatter_(-1, places, weight)

    def _spread(self, by_block: Tensor, by_group: Tensor | None = None) -> Tensor:
        depth = self.shape[-1]
        spread = by_block.float().repeat_interleave(self.block, -1)[..., :depth]
        if by_group is None:
            return spread
        return spread * by_group.float().repeat_interleave(depth // by_group.shape[-1], -1)


@dataclass(frozen=True, eq=False)
class Fused:
    """The columns of projections that differ in format, one after another."""

    parts: tuple[Tensor | Quantized, ...]

    @property
    def shape(self) -> torch.Size:
        *experts, _, depth = self.parts[0].shape
        return torch.Size([*experts, sum(part.shape[-2] for part in self.parts), depth])


Matrix = Tensor | Quantized | Fused


def parts_of(weight: Matrix) -> tuple[Tensor | Quantized, ...]:
    return weight.parts if isinstance(weight, Fused) else (weight,)


def dequantize(weight: Matrix) -> Tensor:
    """Float32, except that a tensor is returned as it is."""
    if isinstance(weight, Fused):
        return torch.cat([dequantize(part).float() for part in weight.parts], -2)
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def concatenate(weights: Sequence[Matrix]) -> Matrix:
    """All their columns, as one projection."""

    def key(part: Any) -> Any:
        order = getattr(part, "order", None)
        return _format(part), order is None or order.tolist()

    runs = groupby((part for weight in weights for part in parts_of(weight)), key)
    parts = [_combine(list(run), lambda t: torch.cat(t, -2) if t[1:] else t[0]) for _, run in runs]
    return parts[0] if len(parts) == 1 else Fused(tuple(parts))


def stack(experts: Sequence[Matrix]) -> Matrix:
    """[experts, columns, depth]. Experts that differ in format are dequantized."""
    split = [parts_of(expert) for expert in experts]
    if len({tuple((_format(part), part.shape) for part in parts) for parts in split}) > 1:
        return torch.stack([dequantize(expert) for expert in experts])
    stacked = []
    for same in zip(*split, strict=True):
        part = _combine(same, torch.stack)
        if isinstance(part, Quantized) and part.order is not None:
            part = replace(part, order=torch.stack([expert.order for expert in same]))
        stacked.append(part)
    return stacked[0] if len(stacked) == 1 else Fused(tuple(stacked))


def _format(part: Tensor | Quantized) -> tuple[Any, ...]:
    """Equal for parts whose tensors can be joined."""
    fields = vars(part).values() if isinstance(part, Quantized) else ()
    return tuple((f.dtype, f.shape[-1]) if isinstance(f, Tensor) else f for f in fields)


def _combine(parts: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """Joins parts of one format, tensor by tensor."""
    if isinstance(parts[0], Tensor):
        return join(list(parts))
    names = [name for name in _BY_COLUMN if isinstance(getattr(parts[0], name), Tensor)]
    return replace(parts[0], **{name: join([getattr(p, name) for p in parts]) for name in names})
