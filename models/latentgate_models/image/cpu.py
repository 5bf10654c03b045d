"""What an image model gains on a CPU: its large linear layers run on the CPU kernels."""

from functools import cache

import torch
from torch import Tensor, nn

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.layer import PackedLinear, swap_linears

LARGE = 256 * 256  # weights; for fewer, waking the kernels' threads costs more than it saves


def narrowest(weight: Tensor) -> Tensor:
    """In the narrowest type that loses nothing."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)


def pack_linears(network: nn.Module) -> None:
    """No gradient passes through it afterwards."""
    ops = cache(lambda: CpuOps(torch.get_num_threads()))
    swap_linears(
        network,
        lambda layer: type(layer) is nn.Linear and layer.weight.numel() >= LARGE,
        lambda layer: PackedLinear(ops(), narrowest(layer.weight), layer.bias),
    )
