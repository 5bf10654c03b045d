"""A checkpoint is served as it is meant, or refused in one line."""

import pytest
import torch
from safetensors.torch import load_file

from latentgate.settings import EngineSettings, ServeSettings
from latentgate.worker.engines import load_engine
from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Sampling
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.load import load_text_engine
from tests.loader.serving import refusal
from tests.text.checkpoints import (
    LIMITS,
    PROMPTS,
    greedy,
    job,
    run,
    save_adapter,
    save_random,
    tokens_of,
    update_json,
    update_tensors,
)
from tests.text.families import PAGED
from tests.text.test_decoder import FAMILIES
from tests.text.test_diffusion import save_bert, save_gemma

CAUSAL = FAMILIES | PAGED
DIFFUSION = {"bert": save_bert, "diffusion_gemma": save_gemma}


def save(folder, family):
    if family in DIFFUSION:
        return DIFFUSION[family](folder)
    return save_random(folder, family.split()[0], **CAUSAL.get(family, {}))


def load(folder, **options):
    return load_text_engine(folder, ReferenceOps(), LIMITS, **options)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "deepseek_v3", "bloom", *DIFFUSION])
def test_an_unknown_tensor_stops_the_start(tmp_path, family):
    save(tmp_path, family)
    names = [name for name in load_file(tmp_path / "model.safetensors") if "vision" not in name]
    name = max(names).rpartition(".")[0] + ".surprise"
    update_tensors(tmp_path, {name: torch.ones(3)})
    assert "surprise" in refusal(tmp_path)


def test_an_unknown_tensor_in_a_draft_model_or_an_adapter_stops_the_start(tmp_path):
    base, draft, adapter = (tmp_path / name for name in "bda")
    for folder in base, draft:
        save_random(folder, "llama")
    save_adapter(base, adapter, target_modules=["q_proj"])
    update_tensors(draft, {"surprise": torch.ones(3)})
    update_tensors(adapter, {"surprise": torch.ones(3)}, "adapter_model.safetensors")
    assert "surprise" in refusal(base, draft=draft)
    assert "surprise" in refusal(base, loras={"a": adapter})


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("mistral", "model.layers.0.self_attn.o_proj.bias", 48),
        ("mistral", "model.layers.0.self_attn.q_norm.weight", 20),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.0.w1.weight_scale", 1),
        ("olmo2", "model.norm.weight", 47),
    ],
)
def test_a_tensor_that_the_config_does_not_call_for_stops_the_start(tmp_path, family, name, size):
    save(tmp_path, family)
    update_tensors(tmp_path, {name: torch.ones(size)})
    assert name in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("bert", "bert.pooler.dense.weight"),
        ("bert", "cls.seq_relationship.weight"),
    ],
)
def test_tensors_that_no_text_depends_on_are_let_be(tmp_path, family, name):
    save(tmp_path, family)
    expected = run(load(tmp_path), job("j", [5, 6]))
    update_tensors(tmp_path, {name: torch.ones(3)})
    assert run(load(tmp_path), job("j", [5, 6])) == expected


def test_an_adapter_that_needs_other_base_weights_or_lies_among_them_is_refused(tmp_path):
    save_random(tmp_path, "llama")
    save_adapter(tmp_path, tmp_path / "a", target_modules=["q_proj"])
    update_json(tmp_path / "a/adapter_config.json", init_lora_weights="pissa_niter_4")
    assert "pissa" in refusal(tmp_path, loras={"a": tmp_path / "a"})
    save_adapter(tmp_path, tmp_path, target_modules=["q_proj"])
    assert "--lora" in refusal(tmp_path)
    assert load(tmp_path, loras={"a": tmp_path}).info.adapters == ("a",)


@pytest.mark.parametrize(
    ("family", "key", "name"),
    [
        ("llama", "intermediate_size", "gate_proj.weight as [72, 48]; its config says [2, 48]"),
        ("llama", "vocab_size", "embed_tokens.weight as [261, 48]"),
        ("mixtral", "num_local_experts", "gate.weight as"),
    ],
)
def test_a_shape_that_the_config_does_not_call_for_stops_the_start(tmp_path, family, key, name):
    save(tmp_path, family)
    update_json(tmp_path / "config.json", **{key: 262 if key == "vocab_size" else 2})
    assert name in refusal(tmp_path)


def test_the_context_of_mpt_ends_with_its_position_biases(tmp_path):
    model = save_random(tmp_path, "mpt", max_seq_len=64, max_position_embeddings=None)
    with pytest.raises(RuntimeError, match="size"):
        model(torch.ones(1, 65, dtype=torch.long))
    assert load(tmp_path).info.context_length == 64


def test_integer_weights_are_refused(tmp_path):
    save(tmp_path, "olmo2")
    update_tensors(tmp_path, {"lm_head.weight": torch.ones(261, 48, dtype=torch.int8)})
    assert "lm_head.weight is torch.int8" in refusal(tmp_path)


def written(engine, **sampling):
    return tokens_of(run(engine, job("j", PROMPTS[1], sampling=Sampling(**sampling)))[0])


@pytest.mark.parametrize(
    ("family", "stored"), [("qwen2", {}), ("bloom", {"temperature": 0.9, "top_k": 50})]
)
def test_do_sample_false_is_greedy_unless_the_request_says_otherwise(tmp_path, family, stored):
    expected = greedy(save(tmp_path, family), PROMPTS[1], 12)
    update_json(tmp_path / "generation_config.json", do_sample=False, **stored)
    engine = load(tmp_path)
    assert written(engine) == expected != written(engine, temperature=1)
    for overrides in {"temperature": 1}, {"do_sample": True}:
        assert written(load(tmp_path, generation_config=overrides)) != expected


@pytest.mark.parametrize("stored", [{"num_beams": 4}, {"suppress_tokens": [0]}, {"top_p": "high"}])
def test_a_default_that_is_not_applied_is_refused_until_it_is_unset(tmp_path, stored):
    expected, [key] = greedy(save(tmp_path, "qwen2"), PROMPTS[1], 12), stored
    update_json(tmp_path / "generation_config.json", typical_p=1.0, min_length=0, **stored)
    assert key in refusal(tmp_path)
    assert written(load(tmp_path, generation_config={key: None}), temperature=0) == expected


@pytest.mark.parametrize(
    ("family", "overrides", "asked"),
    [
        ("bert", {"temperature": 2}, {"sampling": Sampling(2)}),
        ("diffusion_gemma", {"max_denoising_steps": 2}, {"num_inference_steps": 2}),
    ],
)
def test_diffusion_models_take_overrides(tmp_path, family, overrides, asked):
    save(tmp_path, family)
    plain, bare = load(tmp_path), job("j", [5, 6], 8, Sampling())
    expected = run(plain, job("j", [5, 6], 8, **{"sampling": Sampling()} | asked))
    assert run(load(tmp_path, generation_config=overrides), bare) == expected != run(plain, bare)
    assert "repetition_penalty" in refusal(tmp_path, generation_config={"repetition_penalty": 1.1})


def test_overrides_reach_the_models_that_they_are_for(tmp_path):
    save(tmp_path, "qwen2")
    name = str(tmp_path)
    for settings, key in [
        (EngineSettings(generation_config='{"sampler": "euler"}'), "sampler"),
        (ServeSettings(model=[name, "demo"], generation_config={"temprature": 0}), "temprature"),
        (ServeSettings(model=[name, "demo"], generation_config={name: {"sampler": 0}}), "sampler"),
    ]:
        with pytest.raises(LoadError, match=f"--generation-config has {key}"):
            load_engine(name, settings)
    shared = ServeSettings(model=["a", "b"], generation_config={"top_k": 1, "b": {"top_k": 2}})
    assert [shared.overrides(model, []) for model in "ab"] == [{"top_k": 1}, {"top_k": 2}]
