"""Launching a step before the last one's tokens are read changes no event.

The CPU kernels give the same bits in any batch, so the comparison is exact.
"""

import pytest
import torch

from latentgate_models.contract import Failed
from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.runner.overlap import OverlapRunner
from tests.text.checkpoints import (
    LIMITS,
    PROMPTS,
    count_steps,
    deltas,
    job,
    random_tokens,
    run,
    save_random,
    tokens_of,
)
from tests.text.families import DELTA_RULE, GEMMA_4

WARM = Sampling(temperature=1.0)
PENALIZED = Sampling(temperature=0.8, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.3)
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 2, "maxItems": 2}


class AsyncCpuOps(CpuOps):
    placeholders, invariant_kernels = 0, False

    def capture_batches(self, rows, context):
        return []

    def sample_async(self, logits, rows):
        tokens = self.sampled = self.sample(logits, rows)
        return lambda: tokens

    def token_ids(self, tokens):
        self.placeholders += sum(token < 0 for token in tokens)
        return torch.tensor([max(self.sampled[~t], 0) if t < 0 else t for t in tokens])

    def embed(self, tokens, table):
        return super().embed(self.token_ids(tokens).tolist(), table)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


def pair(folder, limits=LIMITS, speculate=False):
    ops = AsyncCpuOps()
    plain, ahead = (load_text_engine(folder, o, limits, {}, speculate) for o in (CpuOps(), ops))
    assert isinstance(ahead.runner, OverlapRunner) and not isinstance(plain.runner, OverlapRunner)
    return plain, ahead, ops


def assert_same(plain, ahead, *jobs):
    """Apart from the count of cached tokens, which depends on when a job starts."""
    expected, logs = run(plain, *jobs), run(ahead, *jobs)
    for log, other in zip(logs, expected, strict=True):
        assert [deltas(log, i) for i in (0, 1)] == [deltas(other, i) for i in (0, 1)]
        assert log[-1].output_tokens == other[-1].output_tokens
    assert ahead.scheduler.pool.available == ahead.scheduler.pool.count
    return logs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling": WARM, "n": 2},
        {"sampling": PENALIZED},
        {"sampling": WARM, "json_schema": SCHEMA, "ignore_eos": False},
        {"sampling": WARM, "stop_token_ids": list(range(40)), "min_tokens": 3},
        {"sampling": WARM, "stop": list("abcdefghijklmnopqrstuvwxyz")},
    ],
    ids=["greedy", "choices", "penalties", "grammar", "stop tokens", "stop strings"],
)
def test_every_token_but_the_last_goes_ahead(folder, options):
    plain, ahead, ops = pair(folder)
    jobs = [job(str(i), prompt, 60 + i, seed=i, **options) for i, prompt in enumerate(PROMPTS)]
    logs = assert_same(plain, ahead, *jobs)
    finishes = [d.finish for log in logs for i in (0, 1) for d in deltas(log, i)]
    assert ops.placeholders == len(finishes) - finishes.count("length")
    assert ("stop" in finishes) == (len(options) > 1 and "n" not in options)


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", pytest.param("gemma4_text", marks=pytest.mark.slow)]
)
def test_transformers_networks_go_ahead_too(tmp_path, family):
    """One has recurrent state. The other has windows, and reads its tokens in every layer."""
    save_random(tmp_path, family, **GEMMA_4 if family == "gemma4_text" else DELTA_RULE)
    plain, ahead, ops = pair(tmp_path)
    stopping = job("stopping", PROMPTS[0], 40, WARM, stop_token_ids=list(range(30)))
    log, _ = assert_same(plain, ahead, job("first", PROMPTS[1], 40, WARM), stopping)
    assert ops.placeholders > 39
    [again] = assert_same(plain, ahead, job("next", PROMPTS[1] + tokens_of(log), 3, WARM))
    assert again[-1].cached_tokens == 64


def test_logprobs_and_echo_come_and_go_among_others(folder):
    plain, ahead, ops = pair(folder)
    scored = job("scored", PROMPTS[2], 5, WARM, logprobs=2, echo=True)
    assert_same(plain, ahead, job("a", PROMPTS[0], 30, WARM), scored, job("b", PROMPTS[1], 1))
    assert 0 < ops.placeholders < 29


def test_preemption(folder):
    """Heads are padded to the CPU's vector width, so the cache is sized in tokens."""
    block = CpuOps().kv_cache(layers=3, count=1, kv_heads=2, head_dim=12)
    tight = Limits(block.nbytes * 512 // CpuOps.block_size, step_tokens=50)
    plain, ahead, ops = pair(folder, tight)
    assert ahead.scheduler.pool.count * ops.block_size == 512  # of the 988 that the jobs reach
    jobs = [job(str(i), random_tokens(20 + i, i), 100, WARM, seed=i) for i in range(8)]
    assert_same(plain, ahead, *jobs)
    assert ahead.scheduler.preemptions


def test_blocks_filled_through_placeholders_are_shared_under_their_real_tokens(folder):
    plain, ahead, _ = pair(folder)
    [log] = assert_same(plain, ahead, job("first", PROMPTS[1], 100, WARM))
    [again] = assert_same(plain, ahead, job("next", PROMPTS[1] + tokens_of(log), 9, WARM))
    assert again[-1].cached_tokens == 128


def test_a_cancel_with_a_token_in_flight(folder):
    plain, ahead, _ = pair(folder)
    gone, kept = job("gone", PROMPTS[0], 40, WARM), job("kept", PROMPTS[1], 40, WARM, seed=1)
    for each in gone, kept:
        ahead.add(ahead.prepare(each, []))
    events = [pair for _ in range(5) for pair in ahead.step() if pair[0] == "kept"]
    ahead.cancel("gone")
    events += [pair for _ in range(5) for pair in ahead.step()]
    ahead.cancel("kept")
    assert events == [("kept", delta) for delta in run(plain, kept)[0][:9]]
    assert ahead.step() == []
    assert_same(plain, ahead, gone, kept)


def test_drafts_take_over_where_they_pay(folder):
    plain, ahead, ops = pair(folder, speculate=True)
    looping = job("looping", PROMPTS[1], 200, Sampling(temperature=0, logit_bias={7: 100}))
    assert_same(plain, ahead, looping, job("free", PROMPTS[2], 200, WARM))
    assert ops.placeholders > 100
    assert count_steps(ahead, looping)[1] < 50


def test_a_failure_ends_one_job_or_one_step_only(folder, monkeypatch):
    plain, ahead, _ = pair(folder)
    ours, forward = job("ours", PROMPTS[1], 20, WARM), ahead.runner.model.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            ahead.runner.model, "forward", lambda *given: forward(*given).fill_(torch.nan)
        )
        assert [type(event) for event in run(ahead, ours)[0]] == [Failed]
    ahead.add(ahead.prepare(ours, []))
    ahead.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ahead.runner.model, "forward", lambda *_: 1 / 0)
        ahead.step()
    ahead.cancel("ours")
    assert_same(plain, ahead, ours)
