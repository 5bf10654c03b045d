"""Batching, replay, events and refusals, on a small random SD3 checkpoint."""

import io
import json
from itertools import cycle

import pytest
import torch
from PIL import Image

from latentgate_models.contract import Done, Job, RequestError, Started
from latentgate_models.contract.image import Picture, Preview, Progress
from latentgate_models.contract.text import TextRequest
from latentgate_models.image.engine import ImageEngine
from latentgate_models.image.io import processor
from latentgate_models.image.sampling.samplers import SAMPLERS
from tests.image.drawing import (
    distance,
    draw,
    encoded,
    hole,
    job,
    pictures,
    pixels,
    run,
    scene,
    watch,
)


@pytest.fixture
def engine(family):
    engine = family("sd3").engine
    yield engine
    assert engine.step() == []
    assert engine.room() == engine.info.capacity


@pytest.mark.parametrize("name", ["sd3", "sd1.5"])
@pytest.mark.parametrize("apart", [0, 2])
def test_a_mixed_batch_gives_each_job_its_solo_result(family, name, apart):
    engine = family(name).engine
    samplers = [each for each in SAMPLERS if each != "scheduler" or name == "sd1.5"]
    varied = zip(samplers, cycle([None, (16, 24)]), cycle([1.0, 2.0, 5.0]), cycle([2, 5, 3, 4]))
    jobs = [
        job(s, id=s, seed=len(s), sampler=s, size=size, guidance_scale=w, num_inference_steps=steps)
        for s, size, w, steps in varied
    ]
    jobs.append(job(image=encoded(scene()), mask=encoded(hole()), num_inference_steps=3))
    for each, events in zip(jobs, run(engine, *jobs, apart=apart), strict=True):
        (solo,) = run(engine, each)
        assert distance(pixels(events[0].data), pixels(solo[0].data)) <= 1, each.id


def test_jobs_share_a_pass_and_only_guided_ones_take_two_rows(engine, monkeypatch):
    batches = watch(monkeypatch, engine.family, "predict")
    run(
        engine,
        job("a", id="a", num_inference_steps=3, guidance_scale=4, sampler="ddpm"),
        job("b", id="b", num_inference_steps=1, guidance_scale=1),
        job("c", id="c", num_inference_steps=2, guidance_scale=0, sampler="heun"),
    )
    assert [len(x) for x in batches] == [4, 3, 3]


def test_a_prompt_is_encoded_once_for_each_tenant(engine, monkeypatch):
    prompts = watch(monkeypatch, engine.family, "encode")
    for tenant in "aab":
        engine.prepare(job("said once", tenant=tenant, guidance_scale=1), [])
    assert prompts == ["said once"] * 2


def test_large_encodings_push_the_least_recently_used_out(family, monkeypatch):
    sd3 = family("sd3").engine.family
    size = sum(part.nbytes for part in sd3.encode("a"))
    monkeypatch.setattr(processor, "CACHE_BYTES", 2 * size)
    engine, prompts = ImageEngine(sd3), watch(monkeypatch, sd3, "encode")
    for prompt in "abacab":
        engine.prepare(job(prompt, guidance_scale=1), [])
    assert prompts == [*"abcb"]


def test_images_beyond_the_batch_limit_wait_their_turn(engine, monkeypatch):
    batches = watch(monkeypatch, engine.family, "predict")
    fields = {"n": 16, "size": (4, 4), "num_inference_steps": 1, "guidance_scale": 1}
    logs = run(engine, *(job(id=name, **fields) for name in "abc"))
    assert [len(x) for x in batches] == [32, 16]
    assert [[p.index for p in pictures(log)] for log in logs] == [list(range(16))] * 3


def test_cancel_frees_the_batch(engine):
    engine.add(engine.prepare(job(n=3), []))
    engine.step()
    assert engine.room() == engine.info.capacity - 1
    engine.cancel("job")
    engine.cancel("job")


@pytest.mark.parametrize(("steps", "after"), [(8, [2, 4, 6]), (1, [1, 1, 1])])
def test_previews_are_spread_over_the_steps(engine, steps, after):
    (log,) = run(engine, job(num_inference_steps=steps, partial_images=3, progress=True))
    assert [e.step for e in log if isinstance(e, Progress)] == list(range(1, steps + 1))
    previews = [(i, e) for i, e in enumerate(log) if isinstance(e, Preview)]
    assert [e.number for _, e in previews] == [0, 1, 2]
    assert [sum(isinstance(e, Progress) for e in log[:i]) for i, _ in previews] == after
    assert [type(e) for e in log[-2:]] == [Picture, Done]
    assert distance(pixels(log[-2].data), draw(engine, num_inference_steps=steps)) == 0


def test_a_replay_from_any_point_completes_the_log_and_repeats_nothing(engine):
    each = job(n=2, num_inference_steps=2, partial_images=1, progress=True, sampler="ddpm")
    (whole,) = run(engine, each)

    def outline(events):
        return [(type(e), getattr(e, "index", 0), getattr(e, "step", 0)) for e in events]

    for cut in range(len(whole)):
        (rest,) = run(engine, each, log=[Started(), *whole[:cut]])
        assert outline(rest) == outline(whole[cut:])
        for again, first in zip(pictures(rest), pictures(whole[cut:]), strict=True):
            assert distance(pixels(again.data), pixels(first.data)) <= 1


@pytest.mark.parametrize("stage", ["predict", "decode"])
def test_a_non_finite_row_fails_its_job_alone(engine, monkeypatch, stage):
    fields = {"num_inference_steps": 2, "guidance_scale": 1}
    expected = draw(engine, **fields)
    owner = engine.family if stage == "predict" else engine.family.autoencoder
    real = getattr(owner, stage)

    def spoiled(x, *rest):
        output = real(x, *rest).clone()
        if len(x) == 3:
            output[0, 0, 0, 0] = torch.nan
        return output

    monkeypatch.setattr(owner, stage, spoiled)
    bad, good = run(engine, job(id="bad", n=2, **fields), job(**fields))
    assert [event.code for event in bad] == ["non_finite_image"]
    assert distance(pixels(good[0].data), expected) <= 1


def test_a_png_says_how_it_was_made_unless_told_not_to(engine):
    told, silent = run(
        engine,
        job("é 龘", n=2, num_inference_steps=2),
        job(id="silent", num_inference_steps=2, embed_settings=False),
    )
    assert json.loads(Image.open(io.BytesIO(told[1].data)).text["latentgate"]) == {
        "model": "base",
        "prompt": "é 龘",
        "seed": 8,
        "size": "32x32",
        "sampler": "euler",
        "num_inference_steps": 2,
        "guidance_scale": 7.0,
        "flow_shift": 3.0,
    }
    assert Image.open(io.BytesIO(silent[0].data)).text == {}


@pytest.mark.parametrize(("name", "limit"), [("sd3.5", 256), ("klein", 512)])
def test_the_encoder_with_the_most_room_sets_the_prompts_limit(family, name, limit):
    engine, quick = family(name).engine, {"size": (8, 8), "num_inference_steps": 1}
    longest = "x" * (limit - engine.family.truncate("x").tokens + 1)  # a token for each letter
    (fits,) = run(engine, job(longest, **quick))
    assert (fits[0].truncated, fits[-1].input_tokens) == (None, limit)
    with pytest.raises(RequestError, match=f"{limit + 1} tokens.* reads {limit}"):
        engine.prepare(job(longest + "y"), [])
    (cut,) = run(engine, job(longest + "yz", truncate_prompt=True, **quick))
    assert cut[0].truncated == "yz"
    assert distance(pixels(cut[0].data), pixels(fits[0].data)) == 0


@pytest.mark.parametrize(
    ("name", "param", "value", "remedy"),
    [
        ("sd3", "n", 17, "from 1 to 16"),
        ("sd3", "num_inference_steps", 0, "from 1 to 1000"),
        ("sd3", "guidance_scale", float("nan"), "from 0 to 100"),
        ("sd3", "flow_shift", 0, "from 0.01"),
        ("sd3", "sampler", "plms", "euler, euler_a"),
        ("sd3", "size", (30, 30), "28x28 or 32x32"),
        ("sd3", "size", (0, 0), "4x4"),
        ("sd3", "size", (1024, 512), "96x48"),
        ("sdxl", "size", (4096, 4096), "2048x2048"),
        ("dit", "size", (64, 64), "32x32"),
        ("sd3", "strength", 0.5, "Send an image"),
        ("sd3", "clip_guidance_scale", 1, "no CLIP image tower"),
        ("sd3", "negative_prompt", "x" * 3000, "truncate_prompt"),
        ("sd3", "prompt", "x" * 32_001, "32000"),
        ("sdxl", "flow_shift", 2, "Omit flow_shift"),
        ("flux-schnell", "guidance_scale", 3.5, "Omit guidance_scale"),
        ("flux-dev", "negative_prompt", "blur", "Omit it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_the_field_and_the_remedy(family, name, param, value, remedy):
    with pytest.raises(RequestError, match=remedy) as refusal:
        family(name).engine.prepare(job(**{param: value}), [])
    assert (refusal.value.failure.status, refusal.value.failure.param) == (400, param)


def test_a_text_request_is_refused(engine):
    with pytest.raises(RequestError, match="makes images"):
        engine.prepare(Job("job", "base", TextRequest(["hello"]), 0), [])
