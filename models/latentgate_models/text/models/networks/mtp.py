"""A checkpoint's own head for multi-token prediction: one further decoder layer, which reads a
hidden state and the token after it, and predicts the token after that.

It runs as a network of the model's family with that one layer. The embedding and the output
projection are the model's.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, PreTrainedConfig

from latentgate_models.contract import LoadError
from latentgate_models.loader.checkpoint import read_tensors
from latentgate_models.loader.lazy import LazyTensor, stored
from latentgate_models.loader.network import fill_network
from latentgate_models.ops import Ops
from latentgate_models.ops.formats import dequantize
from latentgate_models.ops.layer import PackedLinear
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.networks.paged import PagedNetwork
from latentgate_models.text.models.transformers_loader import widen_buffers

# What holds the layer, then the norms of the embedding and the hidden state, the projection of
# both, and the last norm. {} is the model's number of layers.
LAYOUTS = [
    (
        "model.layers.{}.",
        *(f"model.layers.{{}}.{n}" for n in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    ),
    (
        "mtp.layers.0.",
        *(f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")),
    ),
]
SHARED = "embed_tokens.", "shared_head."  # some checkpoints store the model's again


class MtpHead(PagedNetwork):
    """Row i of a span has the token after its position, and the hidden state that `select` gave."""

    def __init__(self, folder: Path, model: Network, ops: Ops, rows: int) -> None:
        """`model` has not run a step yet, and none of its steps will have more `rows`."""
        if not isinstance(model, PagedNetwork):
            raise LoadError("--draft-model mtp needs a model whose layers run on the paged cache")
        config = model.network.config.get_text_config()
        tensors, (enorm, hnorm, projection) = _read(folder, config)
        network = fill_network(
            AutoModelForCausalLM, folder, _one_layer(config), tensors, attn_implementation="eager"
        )
        widen_buffers(network, ops)
        for name, weight in ("enorm", enorm), ("hnorm", hnorm):
            network.add_module(name, norm := copy.deepcopy(network.get_decoder().norm))
            norm.weight.data = dequantize(stored(weight))
        self._project, self._model = PackedLinear(ops, stored(projection), None), model
        self._states = [_keep_hidden_states(each, ops, rows) for each in (model.network, network)]
        self.select([0] * 3, own=False)  # for the dry run
        network.get_input_embeddings().forward = self._inputs_of
        super().__init__(network, ops, {})
        output = model.network.get_output_embeddings().weight
        network.get_output_embeddings().forward = lambda x: functional.linear(x, output)

    def select(self, rows: list[int], own: bool) -> None:
        """The next pass reads these rows' hidden states: of the model's last pass, or its `own`."""
        self._hidden = self._states[own][rows]

    def _inputs_of(self, tokens: Tensor) -> Tensor:
        network = self.network
        both = network.enorm(self._model.embed(tokens)), network.hnorm(self._hidden[None])
        return self._project(torch.cat(both, -1))


def _keep_hidden_states(network: Any, ops: Ops, rows: int) -> Tensor:
    """[rows, width], which each pass overwrites, replays too."""
    width = network.config.get_text_config().hidden_size
    kept = torch.zeros(1 << (rows + 2).bit_length(), width, dtype=ops.dtype, device=ops.device)

    def keep(_: Any, __: Any, output: Any) -> None:
        kept[: output[0].shape[1]].copy_(output[0][0])

    network.get_decoder().register_forward_hook(keep)
    return kept


def _read(folder: Path, config: Any) -> tuple[dict[str, LazyTensor], list[LazyTensor]]:
    """The tensors of the network of one layer, and the three that make its input."""
    tensors = read_tensors(folder, mapped=True)
    for layout in LAYOUTS:
        layer, *others = (name.format(config.num_hidden_layers) for name in layout)
        if all(f"{name}.weight" in tensors for name in others):
            break
    else:
        raise LoadError(f"{folder} has no head for multi-token prediction in a layout that we read")
    *inputs, norm = (tensors.pop(f"{name}.weight") for name in others)
    own = {name.removeprefix(layer): t for name, t in tensors.items() if name.startswith(layer)}
    own = {f"model.layers.0.{name}": t for name, t in own.items() if not name.startswith(SHARED)}
    shape = 1, config.hidden_size
    unused = LazyTensor(shape, partial(torch.zeros, shape, dtype=norm.dtype), norm.dtype, False)
    ends = {"model.embed_tokens.weight": unused, "lm_head.weight": unused}
    return own | ends | {"model.norm.weight": norm}, inputs


def _one_layer(config: PreTrainedConfig) -> PreTrainedConfig:
    """Like the model's last layer, with full attention."""
    fields, layers = config.to_dict(), config.num_hidden_layers
    fields |= {
        key: value[-1:] for key, value in fields.items() if key.endswith("layer_types") and value
    }
    changes = {
        "layer_types": ["full_attention"],
        "first_k_dense_replace": int(fields.get("first_k_dense_replace", 0) > layers),
    }
    fields |= {key: value for key, value in changes.items() if key in fields}
    fields |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    one = {"num_hidden_layers": 1, "vocab_size": 1, "tie_word_embeddings": False}
    return type(config).from_dict(fields | one)
