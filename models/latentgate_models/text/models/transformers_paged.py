"""transformers' decoders, batched and paged through its attention interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from latentgate_models.ops import Attention, Batch, Ops, Span
from latentgate_models.text.core.cache_spec import AttentionSpec, CacheSize, CacheSpec
from latentgate_models.text.models.decoder_config import ROTATIONS, foreign_keys
from latentgate_models.text.models.kv_cache import KvCache

# Each is tested. Others can go wrong in silence, if they mix tokens outside attention or state
# anything in the mask alone, and nothing in a model's class tells the two kinds apart.
FAMILIES = "gpt2 gemma2 gemma3 gemma3_text phi3 olmo2 smollm3 gpt_oss".split()
IMPLEMENTATION = "latentgate"


def can_page(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    ropes = [rope] if "rope_type" in rope else rope.values()  # or one for each kind of layer
    return (
        config.model_type in FAMILIES
        and all(each["rope_type"] in ROTATIONS for each in ropes)
        and not getattr(text, "use_bidirectional_attention", False)
        and not foreign_keys(text)
    )


def cache_specs(config: PreTrainedConfig) -> list[CacheSpec]:
    text = config.get_text_config()
    heads, window = text.num_attention_heads, getattr(text, "sliding_window", None)
    kv_heads = heads if text.model_type == "gpt2" else text.num_key_value_heads
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [
        AttentionSpec(kv_heads, head_dim, window if kind == "sliding_attention" else None)
        for kind in kinds
    ]


class PagedNetwork:
    def __init__(self, network: Any, ops: Ops, size: CacheSize) -> None:
        self._network, self._ops = network, ops
        self._cache = KvCache(ops, cache_specs(network.config), size)

    @torch.no_grad()
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        """All spans go through as one long row; only attention needs to tell them apart."""
        self._cache.copy(copies)
        batch, tokens = self._ops.batch(spans), [t for span in spans for t in span.tokens]
        output = self._network(
            input_ids=torch.tensor([tokens], device=self._ops.device),
            position_ids=batch.positions[None].long(),
            logits_to_keep=batch.outputs.long(),
            use_cache=False,
            paging=(self._ops, self._cache, batch),
        )
        return output.logits[0].to(self._ops.dtype)


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, rows, head_dim]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    paging: tuple[Ops, KvCache, Batch],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    ops, cache, batch = paging
    q, k, v = (x[0].transpose(0, 1).to(ops.dtype).contiguous() for x in (query, key, value))
    out, how = torch.empty_like(q), Attention(scaling, sliding_window, softcap, s_aux)
    ops.attention(q, k, v, cache.layers[module.layer_idx], batch, how, out)
    return out[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
