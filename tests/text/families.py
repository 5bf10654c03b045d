"""Small configs of the families that run in transformers' networks, with their own layers."""

import torch

from tests.text.checkpoints import SMALL, rope

WINDOW = {"sliding_window": 21}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 20}
GEMMA_4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
    "hidden_size_per_layer_input": 8,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
GROUPED = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
DEEPSEEK = LATENT | {"first_k_dense_replace": 1}
LLAMA_4 = {
    "attention_chunk_size": 24,
    "floor_scale": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size_mlp": 32,
    "head_dim": 16,
    "no_rope_layer_interval": 2,
}
SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
QWEN_MOE = WINDOW | SHARED_EXPERT | {"use_sliding_window": True}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
RECURRENT = {
    "qwen3_5_text": DELTA_RULE,
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 32,
        "num_local_experts": 4,
        "residual_multiplier": 0.5,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*EM-",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_intermediate_size": 20,
        "moe_shared_expert_intermediate_size": 20,
    },
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
}
PAGED = RECURRENT | {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    "gemma in bf16": {"head_dim": 16, "dtype": torch.bfloat16},
    "phi3": WINDOW | {"dtype": torch.bfloat16},
    "gpt_oss": MIXED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": DEEPSEEK | rope("yarn", factor=8.0, mscale=1.0, mscale_all_dim=1.0),
    "glm4_moe": GROUPED | {"head_dim": 16, "use_qk_norm": True, "dtype": torch.bfloat16},
    "glm4_moe_lite": LATENT,
    "qwen2_moe": QWEN_MOE,  # it states its window only in the mask
    "llama with another activation": {"hidden_act": "gelu"},
    "llama with dynamic RoPE": rope("dynamic", factor=2.0),
}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
MULTIMODAL = {
    "gemma3": GEMMA,
    "gemma4": GEMMA_4,
    "llama4": LLAMA_4,
    "mistral3": {"model_type": "mistral", "head_dim": 16},
    "qwen3_vl": {"head_dim": 16, "rope_parameters": M_ROPE},
    "kimi_k25": DEEPSEEK,
    "qwen3_5": DELTA_RULE,
    "qwen3_5_moe": DELTA_RULE | SHARED_EXPERT,
}
SPARSE = DEEPSEEK | {"index_topk": 24, "index_head_dim": 16, "index_n_heads": 32}
QWEN_4 = DELTA_RULE | {"indexer_budget": 24, "indexer_head_dim": 16, "hc_lowrank": 8}
PER_SEQUENCE = {
    "deepseek_v32": (SPARSE, "per-sequence"),
    "bloom": ({}, "per-sequence"),
    "xglm in bf16": ({"ffn_dim": 72, "dtype": torch.bfloat16}, "per-sequence"),
    "falcon_mamba": ({}, "per-sequence, with whole prompts"),
    "recurrent_gemma": ({"attention_window_size": 21}, "per-sequence, with whole prompts"),
    "openai-gpt": ({}, "per-sequence, with no cache"),
}
