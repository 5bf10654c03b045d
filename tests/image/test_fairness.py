"""Tenants, and the jobs of one, share the rows of each step."""

import random
from collections import Counter

import pytest

from latentgate_models.contract import Done
from latentgate_models.image.scheduler import Scheduler
from tests.image.drawing import distance, job, pictures, pixels, run


def scheduler(*jobs, rows=32, pixels=3200, min_share=400):
    """Each job is (name, images, pixels), and its tenant is the first letter of its name."""
    made = Scheduler(rows, pixels, min_share)
    for name, count, size in jobs:
        made.add(job(id=name, tenant=name[0]), range(count), size)
    return made


def counts(made, steps=1):
    return Counter(name for _ in range(steps) for name, _ in made.schedule())


def test_one_tenant_fills_the_batch_and_its_short_job_does_not_wait():
    made = scheduler(("a1", 16, 100), ("a2", 16, 100))
    assert counts(made) == {"a1": 16, "a2": 16}
    made.add(job(id="a3", tenant="a"), [0], 100)
    assert made.backlogged() == {"a"}
    got = counts(made, 10)
    assert (got["a3"], got.total(), made.backlogged()) == (10, 320, set())


def test_steps_stay_short_while_a_tenant_wants_little():
    made = scheduler(("a1", 16, 100), ("a2", 16, 100), ("b", 1, 100))
    assert counts(made, 10) == {"a1": 20, "a2": 20, "b": 10}
    made.finish("b", 0)
    assert counts(made).total() == 32


def test_a_large_image_takes_fewer_turns():
    assert counts(scheduler(("a", 1, 4000), ("b", 1, 100)), 110) == {"a": 10, "b": 100}


def test_with_one_row_tenants_and_jobs_take_turns():
    made = scheduler(("a1", 16, 100), ("a2", 1, 100), ("b", 1, 100), rows=1)
    assert counts(made, 40) == {"a1": 10, "a2": 10, "b": 20}
    assert "a" in made.backlogged()


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_stays_within_the_limits_and_starves_no_job(seed):
    pick = random.Random(seed)
    jobs = {
        f"{pick.choice('abc')}{i}": (pick.randint(1, 16), pick.choice([10, 100, 900, 5000]))
        for i in range(pick.randint(1, 6))
    }
    made, seen = scheduler(*((name, *rest) for name, rest in jobs.items())), set()
    for _ in range(300):
        rows = made.schedule()
        assert 1 <= len(set(rows)) == len(rows) <= 32
        assert len(rows) == 1 or sum(jobs[name][1] for name, _ in rows) <= 3200
        seen |= {name for name, _ in rows}
    assert seen == set(jobs)


def test_a_pre_empted_image_goes_on_from_where_it_was(family, monkeypatch):
    engine = family("sd3").engine
    fields = {"guidance_scale": 1, "sampler": "dpmpp_2m_sde"}
    flood = [job(id=i, tenant="a", n=16, num_inference_steps=6, **fields) for i in "12"]
    alone = run(engine, *flood)
    evaluated, predict = [], engine.family.predict
    monkeypatch.setattr(
        engine.family, "predict", lambda x, *rest: evaluated.append(len(x)) or predict(x, *rest)
    )
    for each in flood:
        engine.add(engine.prepare(each, []))
    events = engine.step() + engine.step()
    engine.add(engine.prepare(job(id="b", tenant="b", num_inference_steps=3, guidance_scale=1), []))
    events += engine.step() + engine.step() + engine.step()
    assert [name for name, event in events if isinstance(event, Done)] == ["b"]
    while engine.room() < engine.info.capacity:
        events += engine.step()
    assert sum(evaluated) == 32 * 6 + 3
    for each, solo in zip(flood, alone, strict=True):
        shared = {p.index: p.data for p in pictures(e for name, e in events if name == each.id)}
        assert all(distance(pixels(shared[p.index]), pixels(p.data)) <= 1 for p in pictures(solo))
