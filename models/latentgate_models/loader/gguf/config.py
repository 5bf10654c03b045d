"""transformers' config for a GGUF file. Each of the model's keys is used, or stops the start."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from latentgate_models.contract import first_line
from latentgate_models.loader.gguf.blocks import FLOATS, lazy_tensor
from latentgate_models.loader.gguf.file import GgufFile

Fields = dict[str, Any]

# Scalings of RoPE that the metadata cannot state are stored as a divisor for each frequency.
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Keys that converters write for any model, and the value at which each does nothing.
NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
DESCRIPTIVE = "vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length"
REQUIRED: Any = object()


class _Keys:
    """The architecture's own keys. It notes which were never read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        own = (item for item in file.metadata.items() if item[0].startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): value for key, value in own}
        self._unread = set(self._values) - set(DESCRIPTIVE)

    def __call__(self, key: str, default: Any = REQUIRED) -> Any:
        self._unread.discard(key)
        if default is REQUIRED and key not in self._values:
            raise ValueError(f"it lacks the key {self._prefix}{key}")
        return self._values.get(key, default)

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        if not isinstance(value := self(key, default), int | float) or value <= 0:
            raise self.unsupported(key)
        return value

    def expect(self, key: str, value: Any) -> None:
        if self(key, value) != value:
            raise self.unsupported(key)

    def check_all_read(self) -> None:
        for key in sorted(self._unread):
            self.expect(key, NEUTRAL.get(key))

    def unsupported(self, key: str) -> ValueError:
        return ValueError(f"it sets {self._prefix}{key} to {self(key)}, which is not supported")


def read_config(file: GgufFile) -> PreTrainedConfig:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"it is a GGUF {kind}, and no model")
    if file.architecture not in ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {file.architecture or 'unstated'} is not supported (these "
            f"are: {', '.join(ARCHITECTURES)}): use the model's safetensors"
        )
    if "token_embd.weight" not in file.entries:
        raise ValueError("it has no token_embd.weight")
    keys = _Keys(file)
    fields = _common(keys)
    fields |= ARCHITECTURES[file.architecture](keys, fields)
    rotated = fields["head_dim"] * fields["rope_parameters"].get("partial_rotary_factor", 1)
    keys.expect("rope.dimension_count", round(rotated))
    keys.expect("attention.value_length", fields["head_dim"])
    keys.check_all_read()
    try:
        return AutoConfig.for_model(**fields)
    except Exception as error:  # its validators have errors of their own
        raise ValueError(f"its metadata is invalid: {first_line(error)}") from None


def _common(keys: _Keys) -> Fields:
    entries, metadata = keys.file.entries, keys.file.metadata
    width, heads = keys.number("embedding_length"), keys.number("attention.head_count")
    head_dim = keys.number("attention.key_length", width // heads)
    halves = {FLOATS.get(entry.type) for entry in entries.values()} - {None, torch.float32}
    return {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.number("feed_forward_length"),
        "num_hidden_layers": keys.number("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.number("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.number("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, head_dim),
        "tie_word_embeddings": "output.weight" not in entries,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
        "dtype": halves.pop() if len(halves) == 1 else torch.float32,
    }


def _rope(keys: _Keys, head_dim: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": float(keys.number("rope.freq_base", 10000))}
    factor = keys("rope.scaling.factor", 0) or keys("rope.scale_linear", 0) or 1
    kind = keys("rope.scaling.type", "linear")
    original = keys.number("rope.scaling.original_context_length", keys("context_length"))
    divisors, long, short = (
        lazy_tensor(name, entry).float().clone() if (entry := keys.file.entries.get(name)) else None
        for name in ROPE_TENSORS
    )
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type")
    scaled = kind != "none" and factor != 1
    if (long is None) != (short is None) or scaled + (divisors is not None) + (
        long is not None
    ) > 1:
        raise ValueError("its scalings of RoPE do not go together")
    if divisors is not None:
        return rope | _llama3(divisors, rope["rope_theta"], head_dim)
    if long is not None and short is not None:
        return rope | {
            "rope_type": "longrope",
            "long_factor": long.tolist(),
            "short_factor": short.tolist(),
            "factor": keys("context_length") / original,
            "attention_factor": float(keys("rope.scaling.attn_factor", 1)),
            "original_max_position_embeddings": original,
        }
    if scaled:
        rope |= {"rope_type": kind, "factor": float(factor)}
    if scaled and kind == "yarn":
        stated = {name: keys(f"rope.scaling.{key}", None) for key, name in YARN.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
        rope["original_max_position_embeddings"] = original
    return rope


def _llama3(divisors: torch.Tensor, theta: Any, head_dim: int) -> Fields:
    """The parameters of Llama 3's scaling that give these divisors."""
    turns = theta ** -(torch.arange(0, head_dim, 2) / head_dim) / (2 * math.pi)  # for each token
    factor, low, high = float(divisors.max()), 1.0, 4.0
    for original in (2**power for power in range(4, 21)):
        kept = ((original * turns - low) / (high - low)).clamp(0, 1)
        expected = 1 / ((1 - kept) / factor + kept)
        if divisors.shape == expected.shape and torch.allclose(divisors, expected, rtol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": original,
            }
    raise ValueError("its rope_freqs are not those of Llama 3's scaling, which is not supported")


def _biases(keys: _Keys) -> Fields:
    entries = keys.file.entries
    return {
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
    }


def _experts(keys: _Keys) -> Fields:
    return {
        "num_local_experts": keys.number("expert_count"),
        "num_experts_per_tok": keys.number("expert_used_count"),
    }


def _layer_types(keys: _Keys, period: int) -> list[str]:
    """Unless the file lists them, the last layer of each `period` attends in full."""
    pattern = keys("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (i + 1) % pattern for i in range(keys("block_count"))]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _llama(keys: _Keys, _: Fields) -> Fields:
    """Mistral and Mixtral are stored as Llama too."""
    if keys("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(keys)
    return {"model_type": "llama"} | _biases(keys)


def _qwen3_moe(keys: _Keys, _: Fields) -> Fields:
    own = {"moe_intermediate_size": keys.number("expert_feed_forward_length")}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | own | _experts(keys)


def _granite(keys: _Keys, common: Fields) -> Fields:
    return {
        "model_type": keys.file.architecture,
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "attention_multiplier": keys("attention.scale", common["head_dim"] ** -0.5),
        "logits_scaling": keys("logit_scale", 1.0),
    } | (_experts(keys) if keys.file.architecture == "granitemoe" else _biases(keys))


def _gemma(keys: _Keys, common: Fields, layers_of_27b: int) -> Fields:
    # No key states it: the largest model scales its queries by its width, and others by head_dim.
    by_width = common["hidden_size"] // common["num_attention_heads"]
    largest = common["num_hidden_layers"] == layers_of_27b
    return {
        "query_pre_attn_scalar": by_width if largest else common["head_dim"],
        "final_logit_softcapping": keys("final_logit_softcapping", None),
    }


def _gemma2(keys: _Keys, common: Fields) -> Fields:
    return _gemma(keys, common, 46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0),
        "sliding_window": keys("attention.sliding_window", 4096),
        "layer_types": _layer_types(keys, 2),
    }


def _gemma3(keys: _Keys, common: Fields) -> Fields:
    window = keys("attention.sliding_window", 0)
    local = {"rope_type": "default", "rope_theta": float(keys("rope.freq_base_swa", 10000))}
    ropes = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    return _gemma(keys, common, 62) | {
        "model_type": "gemma3_text",
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": _layer_types(keys, 6 if window else 1),
        "rope_parameters": ropes,
    }


def _phi3(keys: _Keys, common: Fields) -> Fields:
    rotated = keys("rope.dimension_count", common["head_dim"]) / common["head_dim"]
    original = keys("rope.scaling.original_context_length", common["max_position_embeddings"])
    return {
        "model_type": "phi3",
        "sliding_window": keys("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": original,
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": rotated},
    }


def _smollm3(keys: _Keys, _: Fields) -> Fields:
    usual = [(i + 1) % 4 != 0 for i in range(keys("block_count"))]
    rotates = list(map(int, keys("attention.rope_pattern", usual)))
    return {"model_type": "smollm3", "no_rope_layers": rotates} | _biases(keys)


def _gpt_oss(keys: _Keys, common: Fields) -> Fields:
    rope = common["rope_parameters"]
    return _experts(keys) | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.number("expert_feed_forward_length"),
        "sliding_window": keys.number("attention.sliding_window"),
        "layer_types": _layer_types(keys, 2),
        # As in the model's own config. Older files do not state it.
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
    }


# What each architecture adds to the common fields.
ARCHITECTURES: dict[str, Callable[[_Keys, Fields], Fields]] = {
    "llama": _llama,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "olmo2": lambda *_: {"model_type": "olmo2"},
    "smollm3": _smollm3,
    "gpt-oss": _gpt_oss,
}
