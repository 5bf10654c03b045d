"""Puts a network's large linear layers on the kernels, each weight in its own format."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from latentgate_models.loader.lazy import LazyTensor, stored
from latentgate_models.ops import Ops
from latentgate_models.ops.formats import Matrix
from latentgate_models.ops.layer import PackedLinear, swap_linears
from latentgate_models.ops.rounding import Precision

LARGE = 256 * 256  # weights; for fewer, waking the kernels' threads costs more than it saves

_by_handle: weakref.WeakValueDictionary[int, PackedLinear] = weakref.WeakValueDictionary()


class KernelLinear(PackedLinear):
    def __init__(self, ops: Ops, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__(ops, weight, bias)
        self._handle, _by_handle[id(self)] = torch.tensor(id(self)), self

    @property
    def weight(self) -> Tensor:
        """T5 and others ask for its type at every call, which must not unpack it."""
        ops, packed, count = self._ops, self._packed, self.out_features
        shape = count, self.in_features
        return LazyTensor(shape, lambda: ops.embed(list(range(count)), packed), ops.dtype, False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _opaque(x, self._handle, self.out_features)
        return super().forward(x)


@torch.library.custom_op("latentgate::packed_linear", mutates_args=())
def _opaque(x: Tensor, handle: Tensor, outputs: int) -> Tensor:
    """To the compiler a layer is one operation, and which layer is data, so blocks share code."""
    return PackedLinear.forward(_by_handle[int(handle)], x).to(x.dtype)


_opaque.register_fake(lambda x, handle, outputs: x.new_empty(*x.shape[:-1], outputs))


def is_large(layer: Any) -> bool:
    return type(layer) is nn.Linear and layer.weight.numel() >= LARGE


def narrowest(weight: Tensor) -> Matrix:
    """In the narrowest form that loses nothing."""
    if isinstance(weight, LazyTensor):
        return stored(weight)
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)


def pack_on_cpu(network: nn.Module, precision: Precision) -> None:
    """No gradient passes through it afterwards."""
    from latentgate_models.ops.cpu.dit import DitOps

    ops = cache(lambda: DitOps(torch.get_num_threads(), precision))
    swap_linears(
        network, is_large, lambda layer: KernelLinear(ops(), narrowest(layer.weight), layer.bias)
    )


def pack_on_gpu(network: nn.Module, device: torch.device, precision: Precision) -> None:
    """Layers that stay in bfloat16 stay torch's."""

    @cache
    def ops() -> Ops:
        from latentgate_models.ops.cuda.self_check import CheckedCudaOps  # which needs Triton

        return CheckedCudaOps(str(device), quantize=precision, invariant_kernels=False)

    rounds = precision in ("int8", "int4", "fp8")
    swap_linears(
        network,
        lambda layer: is_large(layer) and (rounds or isinstance(layer.weight, LazyTensor)),
        lambda layer: KernelLinear(ops(), stored(layer.weight), layer.bias),
    )
