"""A GGUF file's tensors under transformers' names, with what its converter changed undone."""

import re

import torch
from torch import Tensor

from latentgate_models.loader.gguf.blocks import lazy_tensor
from latentgate_models.loader.gguf.config import ROPE_TENSORS
from latentgate_models.loader.gguf.file import GgufFile
from latentgate_models.loader.lazy import LazyTensor

NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<part>\w+)\.(?P<role>weight|bias)")
OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# A name with no {role} is a parameter of its own, and not a module.
LAYER = {
    "attn_norm": "input_layernorm.{role}",
    "attn_q": "self_attn.q_proj.{role}",
    "attn_k": "self_attn.k_proj.{role}",
    "attn_v": "self_attn.v_proj.{role}",
    "attn_qkv": "self_attn.qkv_proj.{role}",
    "attn_q_norm": "self_attn.q_norm.{role}",
    "attn_k_norm": "self_attn.k_norm.{role}",
    "attn_sinks": "self_attn.sinks",
    "attn_output": "self_attn.o_proj.{role}",
    "post_attention_norm": "post_attention_layernorm.{role}",
    "ffn_norm": "post_attention_layernorm.{role}",
    "ffn_gate": "mlp.gate_proj.{role}",
    "ffn_up": "mlp.up_proj.{role}",
    "ffn_down": "mlp.down_proj.{role}",
    "post_ffw_norm": "post_feedforward_layernorm.{role}",
    "ffn_gate_inp": "mlp.gate.{role}",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
GEMMA = {"ffn_norm": "pre_feedforward_layernorm.{role}"}
OWN_NAMES = {
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "phi3": {"ffn_up": "mlp.gate_up_proj.{role}"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router.{role}"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer.{role}",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear.{role}",
        "ffn_down_exps": "block_sparse_moe.output_linear.{role}",
    },
}
# These rotate neighbouring outputs of Q and K, where transformers rotates a head's two halves.
PERMUTED = "llama", "granite", "granitemoe", "smollm3"
HEADS = {"attn_q": "head_count", "attn_k": "head_count_kv"}


def read_tensors(file: GgufFile) -> dict[str, LazyTensor]:
    """A tensor that is not known keeps its name, and is refused as unused."""
    tensors: dict[str, Tensor] = {
        name: lazy_tensor(name, entry)
        for name, entry in file.entries.items()
        if name not in ROPE_TENSORS
    }
    _fuse_experts(file.architecture, tensors)
    renamed = {}
    for name, tensor in tensors.items():
        new_name = name
        if match := NAME.fullmatch(name):
            new_name, tensor = _rename(file.architecture, match), _restore(file, match, tensor)
        if new_name in renamed:
            raise ValueError(f"it has {name}, which the model does not use")
        renamed[new_name] = tensor if isinstance(tensor, LazyTensor) else _already_read(tensor)
    return renamed


def _already_read(tensor: Tensor) -> LazyTensor:
    return LazyTensor(tensor.shape, lambda: tensor, tensor.dtype, quantized=False)


def _fuse_experts(architecture: str, tensors: dict[str, Tensor]) -> None:
    for name in [name for name in tensors if ".ffn_gate_exps." in name]:
        up = name.replace("gate", "up")
        if up in tensors and tensors[up].shape == tensors[name].shape and tensors[up].ndim > 1:
            fused = torch.cat([tensors.pop(name), tensors.pop(up)], 1)
            if architecture == "gpt-oss":  # gate and up take turns
                fused = fused[:, torch.arange(fused.shape[1]).view(2, -1).T.flatten()]
            tensors[name.replace("gate", "gate_up")] = fused


def _rename(architecture: str, name: re.Match[str]) -> str:
    layer, part, role = name.groups()
    if layer is None:
        return f"{OUTER[part]}.{role}" if part in OUTER else name[0]
    if not (own := (LAYER | OWN_NAMES.get(architecture, {})).get(part)):
        return name[0]
    ending = "_bias" if role == "bias" and "{role}" not in own else ""
    return f"model.layers.{layer}.{own.format(role=role)}{ending}"


def _restore(file: GgufFile, name: re.Match[str], tensor: Tensor) -> Tensor:
    architecture, part = file.architecture, name["part"]
    if architecture in PERMUTED and part in HEADS:
        stated = f"{architecture}.attention."
        heads = file.metadata.get(stated + HEADS[part]) or file.metadata[stated + "head_count"]
        if len(tensor) % (2 * heads):
            raise ValueError(f"{name[0]} does not hold {heads} heads")
        return tensor[torch.arange(len(tensor)).view(heads, -1, 2).mT.flatten()]
    if architecture.startswith("gemma") and part.endswith("norm"):
        return tensor.float() - 1  # transformers adds it as the model runs
    if architecture == "gpt-oss" and tensor.ndim == 3:
        return tensor.mT
    return tensor
