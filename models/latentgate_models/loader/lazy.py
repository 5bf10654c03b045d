"""A checkpoint's tensor before it is read. To torch and transformers it is like any other."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from latentgate_models.ops import formats
from latentgate_models.ops.formats import Fused, Matrix

logger = logging.getLogger(__name__)
aten = torch.ops.aten


class LazyTensor(Tensor):
    """It has the shape of the unpacked weight, and `stored` reads it in its own format.

    Joining, selecting and transposing whole experts or columns gives another lazy tensor, so a
    weight stays packed through transformers' conversions. Any other operation unpacks it.
    """

    read: Callable[[], Matrix]
    quantized: bool
    transposed: bool  # the last two axes are those of `read()`, swapped
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        shape: Sequence[int],
        read: Callable[[], Matrix],
        dtype: torch.dtype = torch.float32,
        quantized: bool = True,
        transposed: bool = False,
    ) -> "LazyTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.read, self.quantized, self.transposed = read, quantized, transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)})"

    @property
    def column_axis(self) -> int:
        return self.ndim - (1 if self.transposed else 2)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        defer, kwargs = _DEFERRED.get(op.overloadpacket), kwargs or {}
        if defer and (deferred := defer(*args, **kwargs)) is not None:
            return deferred
        if op._schema.is_mutable and isinstance(args[0], LazyTensor):
            raise NotImplementedError(f"{op} would change a weight that is still packed")
        args, kwargs = tree_map_only(LazyTensor, lambda t: _unpack(t).to(t.dtype), (args, kwargs))
        return op(*args, **kwargs)


def stored(tensor: Tensor) -> Matrix:
    """What `Ops.pack` takes. A tensor that is not lazy is returned as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.transposed and tensor.quantized:
        say_widened("quantized weights whose blocks run across the outputs")
    return _unpack(tensor) if tensor.transposed else tensor.read()


def widen_parameters(network: nn.Module, dtype: torch.dtype) -> None:
    """Reads the lazy parameters that no packed layer has taken. Tied ones stay tied."""
    widened: dict[int, nn.Parameter] = {}
    for name, lazy in list(network.named_parameters(remove_duplicate=False)):
        if isinstance(lazy, LazyTensor):
            owner, _, own_name = name.rpartition(".")
            module = network.get_submodule(owner)
            if id(lazy) not in widened:
                say_widened(f"the quantized weights of {type(module).__name__}")
                widened[id(lazy)] = nn.Parameter(_unpack(lazy).to(dtype), requires_grad=False)
            setattr(module, own_name, widened[id(lazy)])


@cache  # once for all the layers
def say_widened(what: str) -> None:
    logger.warning("widening %s: no kernel reads them packed, so they take more memory", what)


def _unpack(tensor: LazyTensor) -> Tensor:
    dense = formats.dequantize(tensor.read())
    return dense.mT.contiguous() if tensor.transposed else dense


def _like(tensor: LazyTensor, **changes: Any) -> LazyTensor:
    names = "shape", "read", "dtype", "quantized", "transposed"
    return LazyTensor(**{name: getattr(tensor, name) for name in names} | changes)


def _copy(tensor: LazyTensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    """A quantized weight keeps its format, whatever type of float it is said to have."""
    dtype = dtype or tensor.dtype
    stays = tensor.quantized and dtype.is_floating_point and device in (None, tensor.device)
    return _like(tensor, dtype=dtype) if stays else None


def _transpose(tensor: LazyTensor, first: int = 0, second: int = 1) -> Tensor | None:
    *experts, rows, columns = tensor.shape
    if {first % tensor.ndim, second % tensor.ndim} != {tensor.ndim - 2, tensor.ndim - 1}:
        return None
    return _like(tensor, shape=[*experts, columns, rows], transposed=not tensor.transposed)


def _permute(tensor: LazyTensor, axes: list[int]) -> Tensor | None:
    moved = [place for place, axis in enumerate(axes) if axis % tensor.ndim != place]
    return _transpose(tensor, *moved) if len(moved) == 2 else None


def _alike(tensors: Sequence[Any]) -> bool:
    lazy = all(isinstance(each, LazyTensor) and each.ndim > 1 for each in tensors)
    return lazy and len({each.transposed for each in tensors}) == 1


def _join(tensors: Sequence[LazyTensor], shape: Sequence[int], join: Any) -> Tensor:
    return _like(
        tensors[0],
        shape=shape,
        read=lambda: join([each.read() for each in tensors]),
        quantized=any(each.quantized for each in tensors),
    )


def _cat(tensors: Sequence[LazyTensor], dim: int = 0) -> Tensor | None:
    if not _alike(tensors) or dim % tensors[0].ndim != tensors[0].column_axis:
        return None
    dim, shape = tensors[0].column_axis, list(tensors[0].shape)
    if len({each.shape[:dim] + each.shape[dim + 1 :] for each in tensors}) > 1:
        return None
    shape[dim] = sum(each.shape[dim] for each in tensors)
    return _join(tensors, shape, formats.concatenate)


def _stack(tensors: Sequence[LazyTensor], dim: int = 0) -> Tensor | None:
    if not _alike(tensors) or dim or tensors[0].ndim != 2 or len({t.shape for t in tensors}) > 1:
        return None
    return _join(tensors, [len(tensors), *tensors[0].shape], formats.stack)


def _take(tensor: LazyTensor, dim: int, index: Tensor) -> Tensor | None:
    """The experts or columns that `index` lists, or the one expert that it is."""
    dim %= tensor.ndim
    of_experts = tensor.ndim == 3 and dim == 0
    if not of_experts and (dim != tensor.column_axis or index.ndim != 1):
        return None
    key = (index,) if of_experts or tensor.ndim == 2 else (slice(None), index)

    def read() -> Matrix:
        whole = tensor.read()
        if not isinstance(whole, Fused):
            return whole[key]
        if of_experts:
            return Fused(tuple(part[key] for part in whole.parts))
        say_widened("fused projections that differ in format, and whose outputs are reordered")
        return formats.dequantize(whole)[key]

    shape = [*tensor.shape[:dim], *index.shape, *tensor.shape[dim + 1 :]]
    return _like(tensor, shape=shape, read=read)


def _slice(tensor: LazyTensor, dim: int = 0, *bounds: int | None) -> Tensor | None:
    index = aten.slice(torch.arange(tensor.shape[dim]), 0, *bounds)
    return _like(tensor) if len(index) == tensor.shape[dim] else _take(tensor, dim, index)


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    *before, index = indices
    simple = index is not None and index.dtype == torch.long and all(i is None for i in before)
    if not (simple and isinstance(tensor, LazyTensor)):
        return None
    return _take(tensor, len(before), index)  # type: ignore[arg-type]


def _split(tensor: LazyTensor, sizes: int | list[int], dim: int = 0) -> list[Any] | None:
    parts = [_take(tensor, dim, index) for index in torch.arange(tensor.shape[dim]).split(sizes)]
    return None if parts[0] is None else parts


# Each returns None where the result cannot stay in its format.
_DEFERRED: dict[Any, Callable[..., Any]] = {
    aten.alias: _like,
    aten.detach: _like,
    aten.clone: _copy,
    aten._to_copy: _copy,
    aten.t: _transpose,
    aten.transpose: _transpose,
    aten.permute: _permute,
    aten.cat: _cat,
    aten.stack: _stack,
    aten.slice: _slice,
    aten.select: lambda tensor, dim, index: _take(tensor, dim, torch.tensor(index)),
    aten.index: _index,
    aten.index_select: _take,
    aten.split: _split,
    aten.split_with_sizes: _split,
}
