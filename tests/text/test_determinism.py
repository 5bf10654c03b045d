"""A seeded job's events, logprobs included, are the same to the bit whatever happens around it."""

from itertools import islice

import pytest

from latentgate.bench import prose
from latentgate_models.contract.text import Chat, Sampling
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.self_draft import SelfDraftProposer
from latentgate_models.text.speculation import NgramProposer
from tests.processes import SMOL
from tests.text.checkpoints import count_steps, deltas, job, run, tokens_of

WARM = Sampling(temperature=0.9, top_p=0.95, frequency_penalty=0.1, repetition_penalty=1.05)
TEXT = " ".join(islice(prose(), 60))
OURS = job(
    "ours",
    Chat([{"role": "user", "content": f"Repeat this: {TEXT}"}]),
    48,
    WARM,
    seed=5,
    logprobs=2,
)
SCHEMA = {
    "type": "array",
    "items": {"enum": ["red", "green", "blue"]},
    "minItems": 4,
    "maxItems": 4,
}


SLOW_MODES = [
    pytest.param(mode, marks=pytest.mark.slow) for mode in ("none", "int8", "int4", "fp8")
]


@pytest.fixture(scope="module", params=["auto", *SLOW_MODES])
def ops(request):
    return CpuOps(quantize=request.param)


@pytest.fixture(scope="module")
def fresh(ops):
    """Makes engines with an empty cache, on one copy of the weights."""
    loaded = load_text_engine(locate(SMOL), ops, Limits(cache_bytes=256 << 20), speculate=False)

    def make(tokens=4096, step_tokens=256, proposer=None):
        scheduler = Scheduler(BlockPool(tokens // ops.block_size, ops.block_size), 64, step_tokens)
        return TextEngine(loaded.runner, loaded.inputs, scheduler, proposer)

    return make


@pytest.fixture(scope="module")
def alone(fresh):
    return deltas(run(fresh(), OURS)[0])


def others(count, tokens):
    words = islice(prose(), 100, None)
    return [
        job(str(i), " ".join(islice(words, 5 + 3 * i)), tokens, WARM, seed=i) for i in range(count)
    ]


def test_among_fifteen_others(fresh, alone):
    crowd = others(15, 30)
    assert deltas(run(fresh(step_tokens=77), *crowd[:7], OURS, *crowd[7:])[7]) == alone


def test_on_a_prefix_hit(fresh, alone):
    engine = fresh()
    [first], [second] = run(engine, OURS), run(engine, OURS)
    assert (first[-1].cached_tokens, second[-1].cached_tokens) == (0, second[-1].input_tokens - 1)
    assert deltas(second) == alone


def test_tenants_share_no_prefix(fresh):
    engine = fresh()
    logs = [run(engine, job("j", TEXT, 1, tenant=tenant))[0] for tenant in ("a", "b", "a")]
    assert [log[-1].cached_tokens > 0 for log in logs] == [False, False, True]


def test_after_preemption(fresh, alone):
    engine = fresh(tokens=320)
    assert deltas(run(engine, *others(3, 70), OURS)[-1]) == alone
    assert engine.scheduler.preemptions
    assert engine.scheduler.pool.available == engine.scheduler.pool.count


class Oracle(NgramProposer):
    """Guesses right, except at every seventh token."""

    def __init__(self, tokens, start):
        self.tokens, self.start = [t + (i % 7 == 6) for i, t in enumerate(tokens)], start

    def propose(self, sequence, most, _):
        return self.tokens[len(sequence.tokens) - self.start :][:most]


def test_with_speculation(fresh, alone):
    start = run(fresh(), OURS)[0][-1].input_tokens
    [log], steps = count_steps(fresh(proposer=Oracle([d.token for d in alone], start)), OURS)
    assert (deltas(log), steps) == (alone, 8)


@pytest.mark.slow
def test_with_drafts_from_a_4_bit_copy(ops, fresh, alone):
    def drafting(**options):
        engine = fresh(**options)
        proposer = SelfDraftProposer(engine.runner, ops, cost=0.1)
        return TextEngine(engine.runner, engine.inputs, engine.scheduler, proposer)

    story = job("story", "Once upon a time", 40, Sampling(0.7), seed=1, logprobs=1)
    [log], steps = count_steps(drafting(), story)
    assert log == run(fresh(), story)[0]
    assert steps < 24
    engine = drafting(tokens=320)
    assert deltas(run(engine, *others(3, 70), OURS)[-1]) == alone
    assert engine.scheduler.preemptions
    assert deltas(run(engine, OURS)[0]) == alone  # on the blocks that drafts have written to


def test_lookup_speeds_up_a_copy_and_stops_where_it_should(fresh):
    line = "The quick brown fox jumps over the lazy dog, and then it runs back to the dark wood.\n"
    for options in {}, {"stop": ["wood"]}:  # even in four bits, the model goes on with this
        copy = job("copy", f"{line * 5}The quick", 45, logprobs=1, **options)
        [plain], plain_steps = count_steps(fresh(), copy)
        [guessed], steps = count_steps(fresh(proposer=NgramProposer()), copy)
        assert guessed == plain
        assert steps < plain_steps / 2


@pytest.mark.parametrize(
    "options", [{"json_schema": SCHEMA}, {"stop": ["e t", "never"], "min_tokens": 6, "echo": True}]
)
def test_continuing_from_any_point_of_the_log(fresh, options):
    ours = job("j", "Some colours:", 20, WARM, seed=4, n=2, logprobs=1, **options)
    [whole] = run(fresh(), ours)
    assert tokens_of(whole, 0) != tokens_of(whole, 1)
    for cut in {*range(1, len(whole), 6), len(whole) - 1}:
        [resumed] = run(fresh(), ours, log=whole[:cut])
        assert len(resumed) == len(whole)
        assert resumed[-1].output_tokens == whole[-1].output_tokens
        assert [deltas(resumed, i) for i in (0, 1)] == [deltas(whole, i) for i in (0, 1)]


def test_cancelling_frees_every_block(fresh):
    engine = fresh(step_tokens=20)
    for each in (jobs := [OURS, *others(3, 9)]):
        engine.add(engine.prepare(each, []))
    engine.step()
    for each in jobs:
        engine.cancel(each.id)
    assert engine.step() == []
    assert engine.scheduler.pool.available == engine.scheduler.pool.count


def test_a_failed_step_leaves_nothing_to_reuse(fresh, alone, monkeypatch):
    run(fresh(), *others(4, 1))  # fills the same blocks with something else
    engine = fresh()
    engine.add(engine.prepare(OURS, []))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner.model, "forward", lambda *_: 1 / 0)
        engine.step()
    engine.cancel(OURS.id)
    assert deltas(run(engine, OURS)[0]) == alone
