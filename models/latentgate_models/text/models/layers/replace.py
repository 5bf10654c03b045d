"""Puts our layers into one of transformers' networks, wherever a row depends on no other."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from latentgate_models.loader.lazy import LazyTensor, stored
from latentgate_models.ops import Ops
from latentgate_models.text.models.layers.experts import as_experts
from latentgate_models.text.models.layers.linear import EmbeddingTable, Linear, PackedWeight
from latentgate_models.text.models.layers.rowwise import as_rms_norm, as_swiglu_mlp
from latentgate_models.text.models.layers.step import Step
from latentgate_models.text.models.lora import Adapter
from latentgate_models.text.models.transformers_loader import move_parameters

ROUTER = re.compile("Router|Gate$|Gating")
ONE_EXPERT = re.compile(r"experts\.\d+\.")  # its rows are a choice of the step's


def text_modules(network: Any) -> nn.ModuleDict:
    """The children of a network that text goes through: not its image or audio towers."""
    if network.config.get_text_config() is network.config:
        return nn.ModuleDict({"decoder": network})
    return nn.ModuleDict(
        {"decoder": network.get_decoder(), "head": network.get_output_embeddings()}
    )


def replace_rowwise_layers(network: Any, step: Step, adapters: Mapping[str, Adapter]) -> None:
    ops = step.ops
    _replace(network, lambda _, module: as_experts(module, ops))
    _replace(network, _Packer(network, step, adapters).pack)
    for name, adapter in adapters.items():
        adapter.check_all_used(name)
    move_parameters(text_modules(network), ops)
    _replace(network, lambda _, module: _fused(module, ops))


def _fused(module: nn.Module, ops: Ops) -> nn.Module | None:
    if type(module) is NewGELUActivation:  # the same function, in one pass and not eight
        return nn.GELU("tanh")
    return as_rms_norm(module, ops) or as_swiglu_mlp(module, ops)


def _replace(network: Any, convert: Callable[[str, Any], nn.Module | None]) -> None:
    """A module that stands in two places is converted once."""
    converted: dict[int, nn.Module | None] = {}
    for name, identity in list(_text_names(network)):  # not the modules, so that old ones are freed
        if identity not in converted:
            converted[identity] = convert(name, network.get_submodule(name))
        if replacement := converted[identity]:
            network.set_submodule(name, replacement)


def _text_names(network: Any) -> Iterator[tuple[str, int]]:
    """Children come before their parents."""
    text = set(text_modules(network).modules())
    for name, module in reversed(list(network.named_modules(remove_duplicate=False))):
        if name and module in text:
            yield name, id(module)


class _Packer:
    def __init__(self, network: Any, step: Step, adapters: Mapping[str, Adapter]) -> None:
        self._step, self._ops, self._adapters = step, step.ops, adapters
        self._input = network.get_input_embeddings()
        self._head = network.get_output_embeddings()
        self._table = getattr(self._input, "weight", None)
        self._packed_table: PackedWeight | None = None  # a tied head shares it

    def pack(self, name: str, module: Any) -> nn.Module | None:
        weight, kind = module._parameters.get("weight"), type(module).__name__
        if weight is None or weight.ndim != 2:
            return None
        if kind in ("Linear", "FalconLinear", "Conv1D"):
            return self._linear(name, weight.T if type(module) is Conv1D else weight, module.bias)
        if module in (self._input, self._head):
            _set_weight(module, self._weight(weight))
        elif ROUTER.search(kind):
            _set_weight(module, self._weight(weight, exact=True))
        elif isinstance(module, nn.Embedding) and not isinstance(weight, LazyTensor):
            _set_weight(
                module, EmbeddingTable.of(self._ops, weight.to(self._ops.device), weight.shape)
            )
        return None

    def _linear(self, name: str, weight: Tensor, bias: Tensor | None) -> Linear:
        sizes = {} if ONE_EXPERT.search(name) else {name: weight.shape}
        loras = {key: adapter.fuse(sizes, self._ops) for key, adapter in self._adapters.items()}
        packed = self._weight(weight, bias, exact=bool(re.search(r"router|\.gate$", name)))
        return Linear(self._step, packed, bias, {key: lora for key, lora in loras.items() if lora})

    def _weight(
        self, weight: Tensor, bias: Tensor | None = None, exact: bool = False
    ) -> PackedWeight:
        is_table = weight is self._table and bias is None
        if is_table and self._packed_table is not None:
            return self._packed_table
        ops = self._ops
        packed = PackedWeight.of(ops, ops.pack(stored(weight), bias, exact), weight.shape)
        if is_table:
            self._packed_table = packed
        return packed


def _set_weight(module: nn.Module, weight: Tensor) -> None:
    del module.weight
    module.weight = weight
