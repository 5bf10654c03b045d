"""With recurrent layers too, a seeded job's events are the same to the bit whatever happens."""

import pytest

from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.load import load_text_engine
from tests.text.checkpoints import (
    LIMITS,
    count_steps,
    deltas,
    job,
    random_tokens,
    run,
    save_random,
    tokens_of,
)
from tests.text.families import RECURRENT
from tests.text.test_determinism import Oracle

PROMPT = random_tokens(150)


def sampled(name, prompt, tokens=30):
    return job(name, prompt, tokens, Sampling(1.0), seed=3, logprobs=1)


OURS = sampled("ours", PROMPT)


@pytest.fixture(scope="module", params=["qwen3_5_text", "nemotron_h", "lfm2"])
def fresh(request, tmp_path_factory):
    """Makes engines with an empty prefix cache, over memory that earlier ones have written."""
    folder, ops = tmp_path_factory.mktemp("recurrent"), CpuOps()
    save_random(folder, request.param, **RECURRENT[request.param])
    loaded = load_text_engine(folder, ops, LIMITS)

    def make(tokens=2048, step_tokens=256, proposer=None):
        size = CacheSize(tokens // ops.block_size, states=32)
        scheduler = Scheduler.for_cache(size, ops.block_size, 8, step_tokens)
        return TextEngine(loaded.runner, loaded.inputs, scheduler, proposer)

    return make


@pytest.fixture(scope="module")
def alone(fresh):
    return run(fresh(), OURS)[0]


def test_in_chunks_among_others(fresh, alone):
    others = [sampled(str(i), random_tokens(5 + 9 * i, i + 1), 8) for i in range(4)]
    assert run(fresh(step_tokens=23), *others, OURS)[-1] == alone


def test_after_preemption(fresh, alone):
    engine, other = fresh(tokens=240), sampled("other", random_tokens(30, 1), 70)
    assert deltas(run(engine, other, OURS)[1]) == deltas(alone)
    assert engine.scheduler.preemptions
    assert all(pool.available == pool.count for pool in engine.scheduler.cache.pools)


def test_another_worker_continues_the_log(fresh, alone):
    assert deltas(run(fresh(), OURS, log=alone[:12])[0]) == deltas(alone)


def test_from_the_snapshot_of_a_common_prefix(fresh, alone):
    engine = fresh()
    run(engine, *(sampled(str(i), PROMPT[:100] + random_tokens(40, i), 1) for i in (1, 2)))
    for cached in 96, 128:  # where the prompts part, and then near its own end
        [log] = run(engine, OURS)
        assert (deltas(log), log[-1].cached_tokens) == (deltas(alone), cached)


def test_with_drafts_that_are_partly_wrong(fresh, alone):
    [log], steps = count_steps(fresh(proposer=Oracle(tokens_of(alone), len(PROMPT))), OURS)
    assert deltas(log) == deltas(alone)
    assert steps < 10
