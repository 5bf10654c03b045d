"""A small twin of a config: all its layers, of the same kinds, with random weights.

Heads keep their size, so whatever is stated for each of their dimensions still holds. There are
fewer of them, and windows, chunks and budgets are so short that a few tokens pass them.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from latentgate_models.contract import LoadError
from latentgate_models.text.models.layers.replace import text_modules

VOCABULARY = 320
REACH = 16  # tokens
# The most that a field may be, by its name. The first match counts.
CEILINGS = {
    r"vocab_size": VOCABULARY,
    r"(?<!max_)window(?!.*pattern)|attention_chunk_size|attn_chunk|budget|^index_topk$|local_attention$"
    r"|floor|original_max_position|rel_extent": REACH,
    r"intermediate|ffn_(dim|hidden)|_ff$|^dff$|_inner$|feed_forward_size": 64,
    r"lora_rank|lowrank|per_layer_input": 32,
    r"^(n|num|moe_num)_(local_|routed_)?experts$": 8,
    r"per_tok$|top_k_experts|^moe_(top_?)?k$|^n_group$": 2,
    r"^topk_group$": 1,
}
WIDTH = re.compile(
    r"hidden_size$|^d_model$|^n_embd$|d_ssm$|lru_width|embed(ding|_proj)?_(size|dim)$"
)
# An indexer keeps its heads: with few, many scores are zero, and ties pick the keys.
HEADS = re.compile(r"^(?!index)(.*_)?heads(_per_layer)?$|^n_head$")
GROUPS = re.compile(r"key_value_heads|kv_(n_)?heads|n_?groups$|^o_groups$")  # they divide the heads


def network_class(config: PreTrainedConfig) -> Any:
    """With its image tower, unless the checkpoint was saved from a class that has none."""
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    only_text = causal and any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not only_text:
        return transformers.AutoModelForImageTextToText
    if causal:
        return transformers.AutoModelForCausalLM
    raise LoadError(f"transformers has no model of type {config.model_type} that continues text")


def twin_configs(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Fields for the config's class, to try in turn: with two heads or more, one, and all."""
    fields, text = config.to_dict(), config.get_text_config()
    key = next((name for name in config.sub_configs if getattr(config, name) is text), None)
    own = fields[key] if key else fields
    sizes = [(name, value) for name, value in own.items() if type(value) is int and value > 0]
    heads = [value for name, value in sizes if HEADS.search(name) and not GROUPS.search(name)]
    widths = [value for name, value in sizes if WIDTH.search(name) and not _ceiling(name)]
    common = math.gcd(*heads, *widths)
    divisors = [
        d for d in range(1, common + 1) if not common % d and max(widths, default=0) >= 64 * d
    ]
    paired = [d for d in divisors if min(heads, default=2 * d) >= 2 * d]
    for factor in dict.fromkeys([max(paired, default=1), max(divisors, default=1), 1]):
        small = _shrink("", own, factor)
        yield fields | {key: small} if key else small


def build_twin(kind: type[PreTrainedConfig], fields: dict[str, Any]) -> Any:
    """Its weights take no memory until `randomize` writes them."""
    config = kind.from_dict(copy.deepcopy(fields))
    with no_init_weights():
        twin = network_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    twin.tie_weights()
    return twin.requires_grad_(False).eval()


def randomize(twin: Any, seed: int) -> Any:
    """At sizes where every layer counts, and none magnifies rounding errors much."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in text_modules(twin).named_parameters():
        parameter.uniform_(-1, 1, generator=generator)
        if parameter.ndim > 1:
            parameter.mul_((3 / max(parameter.shape[1:])) ** 0.5)  # it keeps the variance
        else:
            parameter.mul_(0.2).add_(0 if "bias" in name else 0.6)
        if name.endswith("A_log"):  # so that a recurrent state lasts for many tokens
            parameter.sub_(2.5)
    twin.get_input_embeddings().weight.uniform_(-0.5, 0.5, generator=generator)
    return twin


def _ceiling(name: str) -> int | None:
    return next((most for pattern, most in CEILINGS.items() if re.search(pattern, name)), None)


def _shrink(name: str, value: Any, factor: int) -> Any:
    if isinstance(value, dict):
        return {key: _shrink(str(key), each, factor) for key, each in value.items()}
    if isinstance(value, list):
        return [_shrink(name, each, factor) for each in value]
    if name == "initializer_range":  # some families divide their parameters by it
        return 1.0
    if type(value) is not int or value <= 0:
        return value
    if name == "pad_token_id":
        return min(value, VOCABULARY - 1)
    if most := _ceiling(name):
        return min(value, most)
    if WIDTH.search(name) or HEADS.search(name) or GROUPS.search(name):
        return 1 if value % factor else value // factor
    return value
