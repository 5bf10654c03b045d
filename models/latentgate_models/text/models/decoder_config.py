"""A checkpoint's config, turned once into what the native decoder needs."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from latentgate_models.text.core.cache_spec import AttentionSpec, CacheSpec

FAMILIES = "llama mistral qwen2 qwen3 granite granitemoe mixtral qwen3_moe".split()
ROTATIONS = "default", "linear", "llama3", "yarn"  # the others change with a sequence's length
# The config fields that are read here, that show in the tensors, or that only training uses.
KNOWN = set(
    """vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    hidden_act max_position_embeddings rms_norm_eps tie_word_embeddings rope_parameters
    sliding_window use_sliding_window max_window_layers layer_types embedding_multiplier
    residual_multiplier attention_multiplier logits_scaling num_experts_per_tok norm_topk_prob
    intermediate_size moe_intermediate_size num_experts num_local_experts decoder_sparse_step
    mlp_only_layers attention_bias mlp_bias
    initializer_range use_cache pad_token_id bos_token_id eos_token_id pretraining_tp
    attention_dropout output_router_logits router_aux_loss_coef router_jitter_noise""".split()
)
# Keys that transformers' loader or cache acts on, whatever the family.
SHARED = {"transformers_weights", "sliding_window", "attention_chunk_size", "layer_types"}


class NotNativeError(Exception):
    """The message says what the native decoder does not know."""


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    experts: int
    expert_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer
    eps: float
    tied: bool
    qk_norm: bool
    biased: frozenset[str]  # the projections that have a bias
    embedding_scale: float
    attention_scale: float
    logit_scale: float
    chosen_experts: int
    normalize_experts: bool
    frequencies: Tensor  # [head_dim / 2]
    rotary_scale: float

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [AttentionSpec(self.kv_heads, self.head_dim, window) for window in self.windows]

    def rope_table(self, length: int) -> Tensor:
        """[length, (cos, sin), head_dim / 2]"""
        angles = torch.arange(length)[:, None].float() * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self.rotary_scale


def foreign_keys(config: PreTrainedConfig) -> set[str]:
    declared = {field.name for field in fields(config)}
    return {name for name in SHARED - declared if getattr(config, name, None)}


def read_decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    if config.model_type not in FAMILIES:
        raise NotNativeError(f"the model type {config.model_type}")
    declared = {field.name for field in fields(config)} - {f.name for f in fields(PreTrainedConfig)}

    def get(name: str, default: Any = None) -> Any:
        """transformers' layers read only the fields that their family declares."""
        return getattr(config, name) if name in declared else default

    rope = config.rope_parameters
    kinds = get("layer_types") or ["sliding_attention"] * config.num_hidden_layers
    unknown = [
        *sorted(declared - KNOWN),
        *{config.hidden_act} - {"silu"},
        *{rope["rope_type"]} - set(ROTATIONS),
        *set(kinds) - {"full_attention", "sliding_attention"},
        *(["partial_rotary_factor"] if rope.get("partial_rotary_factor", 1) != 1 else []),
        *sorted(foreign_keys(config)),
        *([] if getattr(config, "is_causal", True) else ["is_causal"]),
    ]
    if unknown:
        raise NotNativeError(", ".join(unknown))

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        frequencies, rotary_scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, rotary_scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    # Granite scales what each layer adds to the stream. Dividing the whole stream by that factor
    # is the same model, since only norms read it.
    residual = get("residual_multiplier", 1.0)
    biased = {
        "q_proj k_proj v_proj": get("attention_bias") or config.model_type == "qwen2",
        "o_proj": get("attention_bias"),
        "gate_proj up_proj down_proj": get("mlp_bias"),
    }
    return DecoderConfig(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        experts=get("num_local_experts") or get("num_experts", 0),
        expert_width=get("moe_intermediate_size", config.intermediate_size),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(get("sliding_window") if k == "sliding_attention" else None for k in kinds),
        eps=config.rms_norm_eps / residual**2,
        tied=config.tie_word_embeddings,
        qk_norm=config.model_type.startswith("qwen3"),
        biased=frozenset(name for names, has in biased.items() if has for name in names.split()),
        embedding_scale=get("embedding_multiplier", 1.0) / residual,
        attention_scale=get("attention_multiplier", head_dim**-0.5),
        logit_scale=1 / get("logits_scaling", 1.0),
        chosen_experts=get("num_experts_per_tok", 0),
        normalize_experts=get("norm_topk_prob", True),
        frequencies=frequencies,
        rotary_scale=rotary_scale,
    )
