"""A torch module over `Ops.linear`, for the networks of other libraries."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from latentgate_models.ops import Ops
from latentgate_models.ops.formats import Matrix


class PackedLinear(nn.Module):
    def __init__(self, ops: Ops, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self._ops, self._packed, self.out_features = ops, ops.pack(weight, bias), weight.shape[0]
        self.in_features = weight.shape[1]
        self.bias = None if bias is None else bias.to(ops.device, ops.dtype)

    @cached_property
    def weight(self) -> Tensor:
        """A second copy, made only for the few layers that reach inside their linears."""
        return self._ops.embed(list(range(self.out_features)), self._packed)

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self.out_features), dtype=self._ops.dtype)
        rows = x.reshape(-1, x.shape[-1]).to(out).contiguous()
        self._ops.linear(rows, self._packed, out.view(-1, self.out_features))
        return out


def swap_linears(
    network: nn.Module, select: Callable[[Any], bool], convert: Callable[[Any], nn.Module]
) -> None:
    """Replace each layer that `select` accepts by `convert(layer)`. Tied layers stay tied."""
    converted: dict[tuple[int, int], nn.Module] = {}
    # Found while all weights are alive, since a freed one's id may be given out again.
    keys = {id(m): (id(m.weight), id(m.bias)) for m in network.modules() if select(m)}
    # Only parents are listed, so that old weights are freed along the way.
    for parent in [module for module in network.modules() if list(module.children())]:
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, child in children:
            if select(child):
                key = keys[id(child)]
                if key not in converted:
                    converted[key] = convert(child)
                setattr(parent, name, converted[key])
