"""Converts a checkpoint to GGUF by the format's conventions, with `gguf`'s names and writer."""

import json
import re
import shutil

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.text.checkpoints import update_tensors

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def convert(folder, kind=Type.Q8_0, metadata={}, **splitting):  # noqa: B006
    """Returns the file, and a copy of `folder` with the weights that `gguf` reads from it."""
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    tensors, plain = load_file(folder / "model.safetensors"), folder.with_name("plain")
    stated, extra = _hyperparameters(config)
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    path = folder.with_name(f"model-{kind.name}.gguf")
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    own = {f"{architecture}.{key}": value for key, value in stated.items()}
    for key, value in (own | tokenizer_keys(folder, config.vocab_size) | metadata).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in _rearranged(architecture, config, tensors):
        its = _kind_of(name, tensor, kind)
        new_name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(new_name, gguf.quantize(tensor.contiguous().numpy(), its), raw_dtype=its)
    for name, tensor in extra.items():
        writer.add_tensor(name, tensor.numpy())
    write(writer)
    shutil.copytree(folder, plain, dirs_exist_ok=True)
    update_tensors(plain, {name: _rounded(name, t, kind) for name, t in tensors.items()})
    return writer.format_shard_names(path)[0], plain


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokenizer_keys(folder, size, pre="gpt-2"):
    stored = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token for token in stored["added_tokens"]}
    texts = {i: text for text, i in stored["model"]["vocab"].items()}
    texts |= {i: token["content"] for i, token in added.items()}
    kinds = {i: 3 if token["special"] else 4 for i, token in added.items()}
    merges = [m if isinstance(m, str) else " ".join(m) for m in stored["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [texts.get(i, f"[PAD{i}]") for i in range(size)],
        "tokenizer.ggml.token_type": [kinds.get(i, 1 if i in texts else 5) for i in range(size)],
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.eos_token_id": min(added),
    }


def _kind_of(name, tensor, kind):
    exact = tensor.ndim == 1 or re.search(r"bias|router|\.gate\.", name)
    return Type.F32 if exact else kind


def _rounded(name, tensor, kind):
    if name.endswith("_proj"):  # gpt-oss has depth before columns
        return _rounded("", tensor.mT.contiguous(), kind).mT.contiguous()
    kind = _kind_of(name, tensor, kind)
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


def _hyperparameters(config):
    stated = {key: getattr(config, name, None) for key, name in KEYS.items()}
    if config.model_type == "gpt_oss":
        stated["expert_feed_forward_length"] = config.intermediate_size
    rope, extra = config.rope_parameters.get("full_attention", config.rope_parameters), {}
    stated["rope.freq_base"] = rope["rope_theta"]
    stated["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        stated |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        stated["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        extra["rope_freqs.weight"] = unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    elif rope["rope_type"] == "longrope":
        stated["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        for reach in "long", "short":
            extra[f"rope_factors_{reach}.weight"] = torch.tensor(rope[f"{reach}_factor"])
    return stated, extra


def _rearranged(architecture, config, tensors):
    for name, tensor in tensors.items():
        if architecture in ("llama", "granite", "granitemoe", "smollm3") and re.search(
            r"\.[qk]_proj", name
        ):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            yield name, tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            yield name, tensor + 1
        elif ".experts.0." in name:
            each = [name.replace("ts.0.", f"ts.{e}.") for e in range(config.num_local_experts)]
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            yield name.replace("ts.0.", "ts."), torch.stack([tensors[one] for one in each])
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield re.sub("block_sparse.*linear", f"mlp.experts.{part}_proj", name), half
        elif architecture == "gpt-oss" and ".experts." in name:
            is_bias = name.endswith("_bias")
            name, tensor = (
                (name[:-5] + ".bias", tensor) if is_bias else (name + ".weight", tensor.mT)
            )
            if "gate_up" in name:
                yield name.replace("gate_up", "gate"), tensor[:, ::2]
                yield name.replace("gate_up", "up"), tensor[:, 1::2]
            else:
                yield name, tensor
        elif ".experts." not in name:
            yield name + ".weight" * name.endswith("sinks"), tensor
