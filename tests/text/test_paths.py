"""transformers' networks on the batched paths, against transformers."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Sampling
from latentgate_models.loader.hub import locate
from latentgate_models.ops import Attention
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.core.cache_spec import AttentionSpec, StateSpec
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.networks import check
from latentgate_models.text.models.networks.paged import PagedNetwork
from latentgate_models.text.models.networks.per_sequence import PerSequenceNetwork, _tensor_bytes
from tests.text.checkpoints import (
    LIMITS,
    PROMPTS,
    SMALL,
    assert_matches,
    deltas,
    greedy,
    job,
    oracle,
    random_tokens,
    rope,
    run,
    save_adapter,
    save_multimodal,
    save_random,
    tokens_of,
)
from tests.text.families import (
    DEEPSEEK,
    DELTA_RULE,
    GEMMA,
    GEMMA_4,
    MULTIMODAL,
    PAGED,
    PER_SEQUENCE,
    QWEN_4,
    QWEN_MOE,
)


def load(folder, loras={}):  # noqa: B006
    return load_text_engine(folder, CpuOps(), LIMITS, loras)


@pytest.mark.parametrize("family", PAGED)
def test_a_paged_family(tmp_path, family):
    model = save_random(tmp_path, family.split()[0], **PAGED[family])
    engine = load(tmp_path)
    assert isinstance(engine.runner.model, PagedNetwork)
    assert_matches(engine, model)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_text(tmp_path, family):
    model = save_multimodal(tmp_path, family, **MULTIMODAL[family])
    engine = load(tmp_path)
    assert isinstance(engine.runner.model, PagedNetwork)
    assert_matches(engine, model)


@pytest.mark.parametrize(
    ("family", "options", "specs"),
    [
        ("gemma4_text", GEMMA_4, [AttentionSpec(2, 16, 21), AttentionSpec(1, 32)]),
        ("deepseek_v3", DEEPSEEK, [AttentionSpec(1, 20 + 8)] * 3),
    ],
)
def test_shared_and_latent_layers_cache_no_more_than_they_need(tmp_path, family, options, specs):
    save_random(tmp_path, family, **options)
    assert load(tmp_path).runner.model.cache_specs == specs


@pytest.mark.parametrize("family", PER_SEQUENCE)
def test_layers_with_no_kernel_run_for_each_sequence_and_start_up_says_so(tmp_path, caplog, family):
    options, path = PER_SEQUENCE[family]
    model = save_random(tmp_path, family.split()[0], **options)
    engine = load(tmp_path)
    assert isinstance(engine.runner.model, PerSequenceNetwork)
    assert f"runs {path}, with no prefix cache" in caplog.text
    assert_matches(engine, model)


def test_qwen4s_sparse_attention_is_right_past_its_budget(tmp_path):
    model = save_multimodal(tmp_path, "qwen4", **QWEN_4)
    engine = load(tmp_path)
    assert any(isinstance(spec, StateSpec) for spec in engine.runner.model.cache_specs)
    assert_matches(engine, model)


def test_a_draft_model_writes_for_a_recurrent_one(tmp_path):
    model = save_random(tmp_path / "m", "qwen3_5_text", **DELTA_RULE)
    save_random(tmp_path / "draft", "llama")
    assert_matches(
        load_text_engine(tmp_path / "m", CpuOps(), LIMITS, draft=tmp_path / "draft"), model
    )


def test_per_sequence_caches_stay_within_the_kv_caches_memory(tmp_path):
    save_random(tmp_path, "bloom")
    token_bytes = 2 * 4 * SMALL["hidden_size"] * SMALL["num_hidden_layers"]
    engine = load_text_engine(tmp_path, CpuOps(), Limits(cache_bytes=256 * token_bytes))
    assert engine.info.context_length == 256
    run(engine, *(job(str(i), random_tokens(90, i)) for i in range(8)))
    held = [each.cache for each in engine.runner.model._sequences.values()]
    assert 0 < sum(map(_tensor_bytes, held)) <= 256 * token_bytes


def test_per_sequence_passes_share_their_matmuls_and_continue_a_log(tmp_path):
    save_random(tmp_path, "bloom")
    ops, rows = CpuOps(), []
    engine, linear = load_text_engine(tmp_path, ops, LIMITS), ops.linear
    ops.linear = lambda x, *rest: rows.append(len(x)) or linear(x, *rest)
    jobs = [job(str(i), random_tokens(9, i)) for i in range(3)]
    whole, *_ = run(engine, *jobs)
    assert set(rows) == {27, 3}
    engine.add(engine.prepare(job("cancelled", random_tokens(5)), []))
    engine.step()
    engine.cancel("cancelled")
    assert run(engine, jobs[0], log=whole[:5]) == [whole]


def test_longrope_goes_by_each_sequences_own_length(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    length = {"original_max_position_embeddings": 42}
    model = save_random(tmp_path, "phi3", **length | rope("longrope", **length, **factors))
    engine = load(tmp_path)
    assert isinstance(engine.runner.model, PagedNetwork)
    assert_matches(engine, model)  # one prompt stays short, one crosses, and one starts long
    cached = PROMPTS[-1][:35]  # under the long frequencies
    assert tokens_of(*run(engine, job("j", cached, 6))) == greedy(model, cached, 6)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_yarns_factor_extends_the_context(tmp_path, family):
    model = save_random(tmp_path, family, max_position_embeddings=64, **rope("yarn", factor=4.0))
    engine = load(tmp_path)
    assert engine.info.context_length == 256
    assert_matches(engine, model)


@pytest.mark.parametrize(("family", "options"), [("qwen2_moe", QWEN_MOE), ("gemma4_text", GEMMA_4)])
def test_output_is_the_same_to_the_bit_in_any_batch(tmp_path, family, options):
    save_random(tmp_path, family, torch.bfloat16, **options)
    jobs = [
        job(str(i), random_tokens(3 + 2 * i, i), 6, Sampling(1.0), seed=i, logprobs=0)
        for i in range(40)
    ]
    together, engine = run(load(tmp_path), *jobs), load(tmp_path)
    for i in range(0, 40, 8):
        assert deltas(*run(engine, jobs[i])) == deltas(together[i])


@pytest.mark.parametrize(
    ("family", "options", "targets"),
    [
        ("gpt2", {}, ["c_attn", "c_fc"]),
        ("gemma2", GEMMA, "all-linear"),
        ("deepseek_v3", DEEPSEEK, ["q_b_proj", "kv_b_proj", "o_proj"]),
        ("qwen3_5_text", DELTA_RULE, "all-linear"),
        ("bloom", {}, "all-linear"),
    ],
)
def test_an_adapter_shares_the_batch_with_its_base(tmp_path, family, options, targets):
    base, prompt = tmp_path / "base", PROMPTS[1]
    models = {
        "m": save_random(base, family, **options),
        "a": save_adapter(
            base, tmp_path / "a", r=4, target_modules=targets, fan_in_fan_out=family == "gpt2"
        ),
    }
    engine = load(base, {"a": tmp_path / "a"})
    logs = run(engine, *(job(name, prompt, model=name) for name in models))
    assert list(map(tokens_of, logs)) == [greedy(model, prompt, 12) for model in models.values()]
    assert_matches(engine, models["a"], "a")


def test_the_verdict_is_remembered_unless_its_file_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO)
    config = AutoConfig.for_model("olmo2", **SMALL)
    verdicts = [check.choose_path(config), check.choose_path(config)]
    assert caplog.text.count("checking") == 1
    [file] = tmp_path.rglob("*.json")
    file.write_text(json.dumps(["paged"]))
    assert [*verdicts, check.choose_path(config)] == [("paged", "")] * 3
    assert caplog.text.count("checking") == 2


def test_the_check_reaches_past_a_real_chunk_size(monkeypatch):
    config = AutoConfig.for_model("llama4_text", num_hidden_layers=4)
    assert config.attention_chunk_size > 1000
    assert check.check(config).path == "paged"
    monkeypatch.setattr("latentgate_models.text.models.layers.attention.Attention", _unchunked)
    assert check.check(config).path == "per-sequence"


def test_the_check_sees_a_state_that_is_lost_between_chunks():
    config = AutoConfig.for_model("mamba", num_hidden_layers=2)
    assert check.check(config).path == "per-sequence, with whole prompts"


def _unchunked(*fields):
    return Attention(*fields[:-1])


def test_a_network_that_looks_ahead_is_refused(tmp_path):
    save_random(tmp_path, "gemma3_text", **GEMMA, use_bidirectional_attention=True)
    with pytest.raises(LoadError, match="no causal language model"):
        load(tmp_path)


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
        load(tmp_path)
