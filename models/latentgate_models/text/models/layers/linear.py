"""Linear layers and other matrices, on `Ops.linear` and `Ops.embed` at their stored precision."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops, Weight
from latentgate_models.text.models.layers.step import Step
from latentgate_models.text.models.lora import LowRank

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel),
}


class PackedWeight(Tensor):
    """Stands where a [columns, depth] parameter stood, for code that uses it directly.

    `linear` and `embedding` run on the packed weight. Anything else gets an unpacked copy.
    """

    ops: Ops
    packed: Weight

    @classmethod
    def of(cls, ops: Ops, packed: Weight, shape: torch.Size) -> Self:
        self = torch.zeros((), dtype=ops.dtype, device=ops.device).expand(shape).as_subclass(cls)
        self.ops, self.packed = ops, packed
        return self

    @cached_property
    def _unpacked(self) -> Tensor:
        return self.unpack()

    def unpack(self) -> Tensor:
        return self.ops.embed(list(range(self.shape[0])), self.packed)

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = as_rows(x, self.ops)
        self.ops.linear(rows, self.packed, out := rows.new_empty(len(rows), self.shape[0]))
        out = out.view(*x.shape[:-1], self.shape[0]).to(x.dtype)
        return out if bias is None else out + bias

    def _embed(self, tokens: Tensor) -> Tensor:
        ids: Any = tokens.flatten() if tokens.is_cuda else tokens.flatten().tolist()  # never a wait
        return self.ops.embed(ids, self.packed).unflatten(0, tokens.shape)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func in (Tensor.float, Tensor.to, Tensor.type):
                wanted = func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
                if wanted.dtype == args[0].dtype:
                    return args[0]
            if func is functional.linear and isinstance(args[1], PackedWeight):
                return args[1]._linear(args[0], *args[2:], **kwargs)
            if func is functional.embedding:
                return args[1]._embed(args[0])
            args, kwargs = tree_map_only(PackedWeight, lambda w: w._unpacked, (args, kwargs))
            return func(*args, **kwargs)


class EmbeddingTable(PackedWeight):
    """A further table, such as of positions: `packed` is the tensor as it was stored."""

    def unpack(self) -> Tensor:
        return self.packed.to(self.ops.dtype)

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self._unpacked, bias)

    def _embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.packed).to(self.ops.dtype)


class Linear(nn.Module):
    """Each adapter's change is added to the rows of the sequences that use it."""

    def __init__(
        self, step: Step, weight: PackedWeight, bias: Tensor | None, loras: Mapping[str, LowRank]
    ) -> None:
        """`weight` was packed with the bias."""
        super().__init__()
        self._step, self._packed, self.loras = step, weight.packed, loras
        self.weight, (self.out_features, self.in_features) = weight, weight.shape
        self.bias = None if bias is None else bias.to(step.ops.device, step.ops.dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = as_rows(x, self._step.ops)
        self.into(rows, out := rows.new_empty(rows.shape[0], self.out_features))
        return out.view(*x.shape[:-1], self.out_features)

    def into(self, x: Tensor, out: Tensor) -> None:
        """Both are [rows, features], and may be columns of something wider."""
        ops = self._step.ops
        ops.linear(x, self._packed, out)
        if not self.loras:
            return
        if x.shape[0] not in self._step.lora_segments:
            raise LoadError("an adapter changes a layer whose input is not one row for each token")
        for adapter, first, end in self._step.lora_segments[x.shape[0]]:
            if change := self.loras.get(adapter):
                change.add(ops, x[first:end], x.new_empty(end - first, change.rank), out[first:end])


def as_rows(x: Tensor, ops: Ops) -> Tensor:
    """[rows, width], as operations take it."""
    return x.reshape(-1, x.shape[-1]).to(ops.dtype).contiguous()
