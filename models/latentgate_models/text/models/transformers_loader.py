"""Loads one of transformers' own networks, with its linear layers on our operations."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from latentgate_models.contract import LoadError
from latentgate_models.loader.safetensors import refuse_unused
from latentgate_models.ops import Ops
from latentgate_models.ops.layer import PackedLinear, swap_linears


def load_network(kind: Any, folder: Path, ops: Ops, **options: Any) -> Any:
    """`kind` is a model class. Only linear weights keep their stored precision."""
    network = _load_strictly(kind, folder, options)
    network.requires_grad_(False)
    _widen_buffers(network, ops)
    swap_linears(
        network,
        lambda layer: type(layer) in (nn.Linear, Conv1D),
        lambda layer: PackedLinear(
            ops, layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias
        ),
    )
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) is NewGELUActivation:  # the same function, in one pass and not eight
            network.set_submodule(name, nn.GELU("tanh"))
    for parameter in network.parameters():
        parameter.data = parameter.to(ops.device, ops.dtype)
    for buffer in network.buffers():
        buffer.data = buffer.to(ops.device)
    return network.eval()


def _load_strictly(kind: Any, folder: Path, options: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config may name implementations that are code on the hub. `None` is transformers' own.
    config._attn_implementation = config._experts_implementation = None
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of faults becomes one line below
    try:
        network, report = kind.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers fills missing and mismatched weights at random.
    if missing := report["missing_keys"]:
        raise LoadError(f"{folder} has no weights for {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise LoadError(f"{folder} has {name} as {list(stored)}; its config says {list(wanted)}")
    refuse_unused(folder, report["unexpected_keys"])
    return network


def _widen_buffers(network: Any, ops: Ops) -> None:
    """None is narrowed, since rotary frequencies must not lose precision.

    Constants such as Gemma's embedding scale are not stored, but computed at the checkpoint's
    precision. transformers computes them again, and leaves what it loaded alone.
    """
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.itemsize < ops.dtype.itemsize:
                buffer.data = buffer.to(ops.dtype)
                if name in module._non_persistent_buffers_set:
                    module._is_hf_initialized = buffer._is_hf_initialized = False
    network.initialize_weights()
