"""A network's vision tower and projector, which run beside its steps, on another thread."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from latentgate_models import budget
from latentgate_models.ops import Ops
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.encoder import BackgroundOps, EncoderOps, swap_layers
from latentgate_models.text.models.layers.attention import UNUSED
from latentgate_models.text.models.layers.replace import text_modules
from latentgate_models.text.models.transformers_loader import move_parameters, pack_linears

IMPLEMENTATION = "latentgate_vision"
FEWEST_PATCHES = 256  # of a tile that is worth a call of its own


class ImageEncoder:
    """It takes one image at a time, so an image's features do not depend on any other's."""

    def __init__(self, network: Any, ops: Ops) -> None:
        """The network's text modules are in use already, and are left alone."""
        self._ops = ops = BackgroundOps(ops) if isinstance(ops, CpuOps) else ops
        # Working out positions leaves state in the network, which its steps must not see.
        self._network = copy.copy(network)
        self._network._modules = {name: copy.copy(m) for name, m in network._modules.items()}
        text, owner = set(text_modules(network).modules()), self._network.base_model
        towers = nn.ModuleDict(
            {
                name: child
                for name, child in owner.named_children()
                if "audio" not in name and text.isdisjoint(child.modules())
            }
        )
        if isinstance(ops, CpuOps):
            pack_linears(towers, ops)
        move_parameters(towers, ops)
        for parameter in owner.parameters(recurse=False):  # such as a separator's embedding
            parameter.data = parameter.to(ops.device, ops.dtype)
        if isinstance(ops, EncoderOps):
            swap_layers(towers, ops)
        owner._modules = {**owner._modules, **towers}
        module: Any
        for module in towers.modules():
            module.encoder_ops = ops
            if getattr(module, "_supports_sdpa", False) and module.config is not network.config:
                ours = isinstance(ops, CpuOps) and module._supports_attention_backend
                module.config._attn_implementation_internal = IMPLEMENTATION if ours else "sdpa"
            for layer in module if isinstance(module, nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: budget.check_cancelled())
            if isinstance(module, GradientCheckpointingLayer) and isinstance(ops, CpuOps):
                module.forward = partial(_tile_by_tile, module.forward)

    @torch.no_grad()
    def encode(self, inputs: Mapping[str, Any]) -> Any:
        """The network's own output for what the processor made of an image. One call at a time."""
        arguments = {name: self._on_device(value) for name, value in inputs.items()}
        encoded = self._network._prepare_multimodal_encoder_kwargs_for_generation(arguments)
        return encoded["mm_encoder_outputs"]["image"]

    def positions(self, tokens: Tensor, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """[axes, tokens], unless they are 0, 1, 2 ..."""
        found = self._network._prepare_position_ids_for_generation(tokens[None], dict(inputs))
        found = found.reshape(-1, len(tokens))
        return None if (found == torch.arange(len(tokens))).all() else found

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._ops.device, self._ops.dtype if value.is_floating_point() else None)


def _tile_by_tile(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A layer on [tiles, patches, width]. One tile's activations stay in the cache, and are small
    enough for the allocator to reuse their pages."""
    tensors = [x for x in tree_leaves((args, options)) if isinstance(x, Tensor)]
    alone = args and len(tensors) == 1 and args[0] is tensors[0]
    if not alone or args[0].ndim != 3 or args[0].shape[1] < FEWEST_PATCHES:
        return layer(*args, **options)
    results = [layer(tile.contiguous(), *args[1:], **options) for tile in args[0].split(1)]
    return tree_map(lambda *same: None if same[0] is None else torch.cat(same), *results)


def _hides(mask: Tensor | None) -> bool:
    return mask is not None and bool(mask.any() if mask.is_floating_point() else not mask.all())


def _attention(
    module: Any,
    query: Tensor,  # [images, heads, patches, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (causal := options.get("is_causal")) is None:
        causal = getattr(module, "is_causal", True)
    further = {name for name, x in options.items() if isinstance(x, Tensor)} - UNUSED
    if causal or further or _hides(attention_mask) or not query.shape == key.shape == value.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    images, heads, patches, head_dim = query.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    starts = list(range(0, len(q) + 1, patches))
    out = module.encoder_ops.bidirectional_attention(q, k, v, starts, options.get("scaling"))
    return out.view(images, patches, heads, head_dim), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
