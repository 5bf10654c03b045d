"""Drafts from a checkpoint's own head for multi-token prediction."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from latentgate.settings import EngineSettings
from latentgate.worker.engines import load_engine
from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.text.checkpoints import (
    LIMITS,
    PROMPTS,
    count_steps,
    deltas,
    job,
    random_tokens,
    run,
    save_multimodal,
    save_random,
    tokens_of,
    update_tensors,
)
from tests.text.families import DEEPSEEK, DELTA_RULE, SHARED_EXPERT

WIDTH = 48
NAMES = {
    "model.layers.3.": [
        f"model.layers.3.{n}" for n in "enorm hnorm eh_proj shared_head.norm".split()
    ],
    "mtp.layers.0.": [
        f"mtp.{n}" for n in "pre_fc_norm_embedding pre_fc_norm_hidden fc norm".split()
    ],
}


def save_with_head(folder, family, prefix, save=save_random, **options):
    """The head's layer has the shapes of the model's second."""
    save(folder, family, **options)
    stored = load_file(folder / "model.safetensors").items()
    parts = ((name.partition("layers.1.")[2], tensor) for name, tensor in stored)
    head = {prefix + name: tensor.flip(0) for name, tensor in parts if name}
    shapes = WIDTH, WIDTH, (WIDTH, 2 * WIDTH), WIDTH
    for name, shape in zip(NAMES[prefix], shapes, strict=True):
        head[f"{name}.weight"] = torch.randn(shape) / 4
    update_tensors(folder, head)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    save_with_head(folder, "deepseek_v3", "model.layers.3.", **DEEPSEEK)
    return folder


def test_the_heads_logits_are_transformers_own(deepseek, monkeypatch):
    engine, seen = load_text_engine(deepseek, CpuOps(), LIMITS, draft="mtp"), {}
    proposer, prompt = engine._proposer, PROMPTS[2]
    predict = proposer._predict

    def watched(sequences, ahead):
        predict(sequences, ahead)
        seen[*sequences[0].tokens, *sequences[0].draft[:ahead]] = (
            ahead,
            proposer._runner._logits[0] * 1,
        )

    monkeypatch.setattr(proposer, "_predict", watched)
    run(engine, job("ended", prompt[:70], 1))  # it leaves the head's keys in the prefix cache
    assert run(engine, job("j", prompt, 5))[0][-1].cached_tokens == 64

    model = AutoModelForCausalLM.from_pretrained(deepseek, attn_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]
    head = MtpModel.from_pretrained(model)
    assert {ahead for ahead, _ in seen.values()} == {0, 1}
    for tokens, (ahead, ours) in seen.items():
        ids = torch.tensor([tokens])
        hidden = model.model(ids[:, : -1 - ahead]).last_hidden_state
        for _ in range(ahead + 1):
            count = hidden.shape[1]
            out = head.forward_layer(
                0, hidden, torch.arange(count)[None], None, ids[:, 1 : count + 1]
            )
            hidden = torch.cat([hidden, out[:, -1:]], 1)
        torch.testing.assert_close(ours, model.lm_head(out[0, -1]), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "family", ["deepseek_v3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)]
)
def test_drafts_save_steps_and_change_no_token(tmp_path, deepseek, family):
    folder = deepseek if family == "deepseek_v3" else tmp_path
    if folder is tmp_path:
        save_with_head(
            folder, family, "mtp.layers.0.", save_multimodal, **DELTA_RULE | SHARED_EXPERT
        )
    plain = load_text_engine(folder, CpuOps(), LIMITS, speculate=False)
    options = {"device": "cpu", "quantize": "none", "kv_cache_mb": 8, "step_tokens": 50}
    drafting = load_engine(str(folder), EngineSettings(draft_model="mtp", **options))
    # So hot that the noise, which the head shares, decides most tokens.
    jobs = [job(str(i), p, 30, Sampling(3000.0), seed=i, logprobs=0) for i, p in enumerate(PROMPTS)]
    (expected, slow), (logs, fast) = (count_steps(e, *jobs) for e in (plain, drafting))
    assert list(map(deltas, logs)) == list(map(deltas, expected)) and fast < 0.7 * slow
    assert tokens_of(*run(drafting, job("j", PROMPTS[1]))) == tokens_of(
        *run(plain, job("j", PROMPTS[1]))
    )


@pytest.mark.slow
def test_preemption_and_a_cancel(deepseek):
    plain = load_text_engine(deepseek, CpuOps(), LIMITS, speculate=False)
    tight = load_text_engine(deepseek, CpuOps(), Limits(170_000, step_tokens=50), draft="mtp")
    tight.add(tight.prepare(job("gone", PROMPTS[0], 40), []))
    tight.step(), tight.step()
    tight.cancel("gone")
    jobs = [job(str(i), random_tokens(20, i), 60, Sampling(3000.0), seed=i) for i in range(3)]
    assert list(map(deltas, run(tight, *jobs))) == list(map(deltas, run(plain, *jobs)))
    assert tight.scheduler.preemptions


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_checkpoint_with_no_head_is_refused(tmp_path, family):
    save_random(tmp_path, family)
    with pytest.raises(LoadError, match="no head for multi-token prediction"):
        load_text_engine(tmp_path, CpuOps(), LIMITS, draft="mtp")
