"""Drafts from a 4-bit copy of the weights save steps on every path, and change no output."""

import pytest
import torch

from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu import draft
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text import self_draft
from latentgate_models.text.load import load_text_engine
from tests.loader.serving import SIZES
from tests.text.checkpoints import LIMITS, PROMPTS, count_steps, job, save_random

FAMILIES = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"head_dim": 32, "sliding_window": 8, "tie_word_embeddings": False},
}


def load(folder, monkeypatch, share):
    """As if the model were large, and the copy's pass took that share of its time."""
    ops, now = CpuOps(), [0.0]

    def clock():
        return now[0]

    def drafting(own=ops.drafting):
        now[0] -= 1 - share
        return own()

    def batch(spans, own=ops.batch):
        now[0] += 1
        return own(spans)

    ops.drafting, ops.batch = drafting, batch
    monkeypatch.setattr(draft, "FEWEST_BYTES", 0)
    monkeypatch.setattr(self_draft, "perf_counter", clock)
    return load_text_engine(folder, ops, LIMITS)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_the_copy_drafts_only_if_it_is_faster(tmp_path, monkeypatch, family):
    save_random(tmp_path, family, **SIZES | FAMILIES[family])
    jobs = [
        job(str(i), p, 60, Sampling(0.2), seed=i, logprobs=1) for i, p in enumerate(PROMPTS[1:])
    ]
    plain, _ = count_steps(load_text_engine(tmp_path, CpuOps(), LIMITS, speculate=False), *jobs)
    (fast, few), (slow, many) = (
        count_steps(load(tmp_path, monkeypatch, share), *jobs) for share in (0.05, 0.9)
    )
    assert fast == slow == plain
    assert few < 0.8 * many


def test_no_copy_is_made_of_a_small_or_4_bit_model_or_without_memory(monkeypatch):
    plain, rounded = CpuOps(), CpuOps(quantize="int4")
    for ops in plain, rounded:
        ops.pack(torch.ones(64, 64))
    assert not plain.can_draft()
    monkeypatch.setattr(draft, "FEWEST_BYTES", 0)
    assert (plain.can_draft(), rounded.can_draft()) == (True, False)
    monkeypatch.setattr(draft, "available_memory", lambda: 64 * 64)
    assert not plain.can_draft()
