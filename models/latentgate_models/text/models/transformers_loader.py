"""Loads one of transformers' own networks, with its linear layers on our operations."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from latentgate_models.loader.lazy import stored, widen_parameters
from latentgate_models.loader.network import read_network
from latentgate_models.ops import Ops
from latentgate_models.ops.layer import PackedLinear, swap_linears


def load_network(kind: Any, folder: Path, ops: Ops, **options: Any) -> Any:
    """`kind` is a model class. Only linear weights keep their stored precision."""
    network = read_network(kind, folder, **options)
    network.requires_grad_(False)
    widen_buffers(network, ops)
    pack_linears(network, ops)
    move_parameters(network, ops)
    return network.eval()


def pack_linears(network: nn.Module, ops: Ops) -> None:
    swap_linears(
        network,
        lambda layer: type(layer) in (nn.Linear, Conv1D),
        lambda layer: PackedLinear(
            ops, stored(layer.weight.T if type(layer) is Conv1D else layer.weight), layer.bias
        ),
    )
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) is NewGELUActivation:  # the same function, in one pass and not eight
            network.set_submodule(name, nn.GELU("tanh"))


def move_parameters(network: nn.Module, ops: Ops) -> None:
    """Those that no packed layer has taken go to the device, in the activations' type."""
    widen_parameters(network, ops.dtype)
    for parameter in network.parameters():
        parameter.data = parameter.to(ops.device, ops.dtype)
    for buffer in network.buffers():
        buffer.data = buffer.to(ops.device)


def widen_buffers(network: Any, ops: Ops) -> None:
    """None is narrowed, since rotary frequencies must not lose precision.

    Constants such as Gemma's embedding scale are not stored, but computed at the checkpoint's
    precision. transformers computes them again, and leaves what it loaded alone.
    """

    @cache
    def wide_network() -> Any:  # some constants are narrow whatever the network's precision
        with torch.device("meta"):
            return type(network)._from_config(copy.deepcopy(network.config), dtype=ops.dtype)

    for path, module in network.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.itemsize < ops.dtype.itemsize:
                buffer.data = buffer.to(ops.dtype)
                if name not in module._non_persistent_buffers_set:
                    continue
                if getattr(wide_network().get_submodule(path), name).dtype == ops.dtype:
                    module._is_hf_initialized = buffer._is_hf_initialized = False
    network.initialize_weights()
