"""Moves the large linear layers of any torch network onto the CPU kernels."""

from functools import cache

import torch
from torch import Tensor, nn

from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.layer import PackedLinear

LARGE = 256 * 256  # weights; for fewer, waking the kernels' threads costs more than it saves


def narrowest(weight: Tensor) -> Tensor:
    """In the narrowest type that loses nothing."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)


def pack_linears(network: nn.Module) -> None:
    """No gradient passes through it afterwards."""
    ops = cache(lambda: CpuOps(torch.get_num_threads()))
    for parent in [module for module in network.modules() if list(module.children())]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and child.weight.numel() >= LARGE:
                setattr(parent, name, PackedLinear(ops(), narrowest(child.weight), child.bias))
