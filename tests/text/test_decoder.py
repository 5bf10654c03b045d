"""The native decoder against transformers."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from latentgate.settings import EngineSettings
from latentgate.worker.engines import load_engine
from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Chat, Sampling
from latentgate_models.loader.hub import locate
from latentgate_models.ops import Span
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.decoder import Decoder
from tests.ops.cases import NEEDS_BF16
from tests.processes import SMOL
from tests.text.checkpoints import (
    LIMITS,
    PROMPTS,
    assert_matches,
    count_steps,
    greedy,
    job,
    oracle,
    rope,
    run,
    save_adapter,
    save_random,
    tokens_of,
)

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
SCALED = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "dtype": torch.float16,
    },
    "llama 3": {"tie_word_embeddings": True, "dtype": torch.bfloat16, **rope("llama3", **LLAMA3)},
    "mistral": {"sliding_window": 21, "head_dim": 20},
    "qwen2": {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "qwen3": {"head_dim": 40, **rope("yarn", factor=8.0)},
    "granite": SCALED,
    "granitemoe": SCALED | EXPERTS | {"attention_multiplier": 0.1},
    "mixtral": EXPERTS | {"sliding_window": 21},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 20, "mlp_only_layers": [1]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_on_both_back_ends(tmp_path, family):
    model = save_random(tmp_path, family.split()[0], **FAMILIES[family])
    for ops in CpuOps(), ReferenceOps():
        engine = load_text_engine(tmp_path, ops, LIMITS)
        assert isinstance(engine.runner.model, Decoder)
        assert_matches(engine, model)


@NEEDS_BF16
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma2"])
def test_bf16_arithmetic_stays_near_float32(tmp_path, family):
    model, tokens = save_random(tmp_path, family, head_dim=20), PROMPTS[1]
    engine = load_engine(str(tmp_path), EngineSettings(device="cpu", quantize="bf16"))
    ours = engine.runner.model.forward([Span(tokens, 0, [0, 1], len(tokens))], [])
    expected = model(torch.tensor([tokens])).logits[0]
    assert 1e-4 < (ours - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize(
    "name",
    [SMOL, pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow)],
)
def test_real_weights_give_transformers_greedy_tokens(name):
    folder = locate(name)
    questions = "Why is the sky blue?", "Write a Python function that reverses a list. " * 20
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": q}]
        for q in questions
    ]
    engine = load_text_engine(folder, CpuOps(), Limits(cache_bytes=256 << 20))
    logs = run(engine, *(job(str(i), Chat(chat), 32) for i, chat in enumerate(chats)))
    del engine
    tokenizer, model = AutoTokenizer.from_pretrained(folder), oracle(folder)
    for chat, log in zip(chats, logs, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([prompt + tokens_of(log)])).logits[0, len(prompt) - 1 : -1]
        assert tokens_of(log) == logits.argmax(-1).tolist()


def test_adapters_and_the_base_share_a_batch_and_no_cache(tmp_path):
    base, paths = tmp_path / "base", {name: tmp_path / name for name in ("a", "b")}
    models = {
        "m": save_random(base, "qwen2"),
        "a": save_adapter(base, paths["a"], r=4, target_modules=["q_proj", "v_proj"]),
        "b": save_adapter(
            base,
            paths["b"],
            r=6,
            target_modules="all-linear",
            use_rslora=True,
            rank_pattern={"k_proj": 2},
            alpha_pattern={"layers.1.mlp.up_proj": 3},
        ),
    }
    engine = load_text_engine(base, CpuOps(), LIMITS, paths)
    asked = [(name, prompt) for prompt in PROMPTS for name in models]
    logs = run(engine, *(job(str(i), prompt, model=name) for i, (name, prompt) in enumerate(asked)))
    assert list(map(tokens_of, logs)) == [
        greedy(models[name], prompt, 12) for name, prompt in asked
    ]
    assert len({tuple(tokens_of(log)) for log in logs}) == len(logs)
    assert_matches(engine, models["b"], "b")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_dora": True}, "magnitude"), ({"modules_to_save": ["lm_head"]}, "lm_head")],
)
def test_an_adapter_is_applied_whole_or_refused(tmp_path, options, cause):
    save_random(tmp_path, "llama")
    save_adapter(tmp_path, tmp_path / "a", target_modules=["q_proj"], **options)
    with pytest.raises(LoadError, match=cause):
        load_text_engine(tmp_path, CpuOps(), LIMITS, {"a": tmp_path / "a"})


def test_pickles_and_remote_code_are_refused(tmp_path):
    model = save_random(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="safetensors"):
        load_text_engine(tmp_path, CpuOps(), LIMITS)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match="custom code"):
        load_text_engine(tmp_path, CpuOps(), LIMITS)
    assert not (tmp_path / "ran").exists()


def test_the_context_is_what_the_cache_holds(tmp_path):
    save_random(tmp_path, "llama")
    assert 0 < load_text_engine(tmp_path, CpuOps(), Limits(100_000)).info.context_length < 512
    with pytest.raises(LoadError, match="kv-cache-mb"):
        load_text_engine(tmp_path, CpuOps(), Limits(100_000, 512))


def test_a_draft_model_saves_steps_and_changes_nothing(tmp_path):
    large, small, other = (tmp_path / name for name in ("large", "small", "other"))
    save_random(large, "llama")
    save_random(small, "llama", torch.bfloat16)  # the same weights, rounded
    save_random(other, "qwen3", head_dim=8)
    jobs = [job(str(i), prompt, 60, Sampling(0.4), seed=i) for i, prompt in enumerate(PROMPTS[1:])]
    plain, steps = count_steps(load_text_engine(large, CpuOps(), LIMITS, speculate=False), *jobs)
    for draft, most in (small, steps / 2), (other, steps):
        logs, taken = count_steps(load_text_engine(large, CpuOps(), LIMITS, draft=draft), *jobs)
        assert logs == plain
        assert taken <= most


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 1}])
def test_a_job_whose_logits_are_not_numbers_fails_alone(tmp_path, options):
    model = save_random(tmp_path, "llama")
    model.model.embed_tokens.weight.data[260] = torch.nan
    model.save_pretrained(tmp_path)
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)
    broken, sound = run(engine, job("a", [1, 260, 2], **options), job("b", PROMPTS[1]))
    assert [event.status for event in broken] == [422]
    assert tokens_of(sound) == greedy(model, PROMPTS[1], 12)
