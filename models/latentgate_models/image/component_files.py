"""Builds a component from a single file and the config in its pipeline's folder."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.loader.checkpoint import mismatch
from latentgate_models.loader.lazy import LazyTensor, stored
from latentgate_models.loader.single_file import SingleFile

Report = Mapping[str, Any]  # `missing_keys` and `unexpected_keys`, as the libraries give them


def read_component(
    file: SingleFile, section: str, kind: Any, place: Path, dtype: torch.dtype
) -> tuple[Any, Report]:
    """Its quantized parameters are `LazyTensor`s."""
    network, tensors = _match(file, section, kind, place)
    if kind.__module__.startswith("transformers"):  # it renames and ties them
        network, report = kind.from_pretrained(
            None,
            config=network.config,
            state_dict={name: _unless_quantized(each) for name, each in tensors.items()},
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
        )
        return network, report
    wide = network._keep_in_fp32_modules or ()
    for name, tensor in tensors.items():
        own = torch.float32 if set(wide) & set(name.split(".")) else dtype
        tensor = _unless_quantized(tensor)
        tensors[name] = tensor.to(own) if tensor.is_floating_point() else tensor
    missing, unexpected = network.load_state_dict(tensors, strict=False, assign=True)
    for pattern in network._keys_to_ignore_on_load_unexpected or ():
        unexpected = [name for name in unexpected if not re.search(pattern, name)]
    return network, {"missing_keys": missing, "unexpected_keys": unexpected}


def check_component(file: SingleFile, section: str, kind: Any, place: Path) -> None:
    """Refuses a file of another model or size, without reading its large weights."""
    _match(file, section, kind, place)


def _match(file: SingleFile, section: str, kind: Any, place: Path) -> tuple[Any, dict[str, Tensor]]:
    """The network without weights, and the file's tensors under its names."""
    with accelerate.init_empty_weights():
        if of_transformers := kind.__module__.startswith("transformers"):
            config = kind.config_class.from_pretrained(place)
            config._attn_implementation = None  # it may name code on the hub
            network = kind(config)
        else:
            network = kind.from_config(kind.load_config(place))
    tensors = file.state_dict(section, network.requires_grad_(False))
    for name, wanted in network.state_dict().items():
        if name in tensors and tensors[name].shape != wanted.shape:
            raise mismatch(file.path, name, tensors[name].shape, wanted.shape)
        if name not in tensors and not of_transformers:
            raise LoadError(f"{file.path} has no weights for {name} of {kind.__name__}")
    return network, tensors


def _unless_quantized(tensor: Tensor) -> Any:
    return tensor if isinstance(tensor, LazyTensor) and tensor.quantized else stored(tensor)
