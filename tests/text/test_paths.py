"""Decoders other than the native one, against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from latentgate_models.contract import LoadError
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.transformers_paged import PagedNetwork
from latentgate_models.text.models.transformers_unbatched import UnbatchedNetwork
from tests.text.checkpoints import (
    LIMITS,
    SMALL,
    assert_matches,
    greedy,
    job,
    oracle,
    random_tokens,
    rope,
    run,
    save_byte_tokenizer,
    save_random,
    shake,
    tokens_of,
)

WINDOW = {"sliding_window": 21}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 20}
PAGED = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    "gemma2 in bf16": GEMMA | {"dtype": torch.bfloat16},
    "gemma3_text": GEMMA,
    "phi3": WINDOW | {"dtype": torch.bfloat16},
    "olmo2": {},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "gpt_oss": MIXED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
}
FACTORS = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
UNBATCHED = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "mamba": {},
    "bloom": {},
    "gemma in bf16": {"head_dim": 16, "dtype": torch.bfloat16},
    "xglm in bf16": {"ffn_dim": 72, "dtype": torch.bfloat16},  # its positions are computed
    "llama4_text": {
        "attention_chunk_size": 16,
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
        "head_dim": 16,
        "no_rope_layer_interval": 2,
    },
    "qwen2_moe": WINDOW
    | {
        "use_sliding_window": True,
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "phi3 with LongRoPE": {"original_max_position_embeddings": 42}
    | rope("longrope", original_max_position_embeddings=42, **FACTORS),
    "llama with another activation": {"hidden_act": "gelu"},
    "llama with a stray window": WINDOW,
    "llama with dynamic RoPE": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    },
}


@pytest.mark.parametrize("family", PAGED)
def test_a_paged_family(tmp_path, family):
    model = save_random(tmp_path, family.split()[0], **PAGED[family])
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)
    assert isinstance(engine.runner.model, PagedNetwork)
    assert_matches(engine, model)


def test_gemma_3_with_its_image_tower(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model("gemma3", text_config=SMALL | GEMMA, vision_config=tower)
    torch.manual_seed(0)
    shake(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)
    assert isinstance(engine.runner.model, PagedNetwork)
    assert_matches(engine, oracle(tmp_path))


@pytest.mark.parametrize("family", UNBATCHED)
def test_any_other_model_runs_unbatched_and_says_so(tmp_path, caplog, family):
    model = save_random(tmp_path, family.split()[0], **UNBATCHED[family])
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)
    assert isinstance(engine.runner.model, UnbatchedNetwork)
    assert "unbatched" in caplog.text
    assert_matches(engine, model)


def test_an_unbatched_model_survives_a_cancel_and_continues_a_log(tmp_path):
    save_random(tmp_path, "lfm2", **UNBATCHED["lfm2"])
    engine, ours = load_text_engine(tmp_path, CpuOps(), LIMITS), job("j", random_tokens(9))
    [whole] = run(engine, ours)
    engine.add(engine.prepare(job("cancelled", random_tokens(5)), []))
    engine.step()
    engine.cancel("cancelled")
    assert run(engine, ours, log=whole[:5]) == [whole]


def test_gpt2s_real_weights():
    folder = locate("openai-community/gpt2")
    prompts = AutoTokenizer.from_pretrained(folder)(["The sea is", "Call me Ishmael. " * 20])[
        "input_ids"
    ]
    engine = load_text_engine(folder, CpuOps(), Limits(64 << 20))
    logs, model = run(engine, *(job(str(i), p, 24) for i, p in enumerate(prompts))), oracle(folder)
    assert list(map(tokens_of, logs)) == [greedy(model, prompt, 24) for prompt in prompts]


def test_missing_weights_are_never_made_up(tmp_path):
    save_random(tmp_path, "llama").model.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="lm_head"):
        load_text_engine(tmp_path, CpuOps(), LIMITS)
