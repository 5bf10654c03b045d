"""Editing by instruction, against each model's diffusers pipeline."""

import numpy as np
import pytest
from diffusers.pipelines.flux import pipeline_flux_kontext as kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as qwen
from PIL import Image

from latentgate_models.contract import RequestError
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
from tests.image.test_families import oracle

PROMPT = "remove the hat"
WIDE, TALL = scene(101, 70), np.flipud(scene(64, 90)).copy()
QWEN = {"negative_prompt": " "}


def uploads(first, *more):
    return {"image": encoded(first), "more_images": tuple(map(encoded, more))}


@pytest.mark.parametrize(
    ("name", "images", "options"),
    [
        ("klein", [WIDE], {"guidance_scale": 1.0}),
        pytest.param("klein-base", [WIDE, TALL], {}, marks=pytest.mark.slow),
        ("flux2-dev", [TALL, WIDE], {}),
        pytest.param("kontext", [WIDE], {"max_area": 48 * 32}, marks=pytest.mark.slow),
        pytest.param("qwen-image-edit", [WIDE], QWEN, marks=pytest.mark.slow),
        pytest.param("qwen-image-edit-2511", [WIDE, TALL], QWEN, marks=pytest.mark.slow),
    ],
)
def test_an_instruction_matches_its_pipeline(family, name, images, options):
    _, pipeline, engine = family(name)
    given = [Image.fromarray(each) for each in images]
    options = options | {"image": given if len(given) > 1 else given[0]}
    theirs = oracle(pipeline, prompt=PROMPT, width=48, height=32, num_inference_steps=2, **options)
    fields = {"size": (48, 32), "num_inference_steps": 2}
    assert distance(draw(engine, PROMPT, **uploads(*images), **fields), theirs) <= 1
    other = uploads(*images[:-1], 255 - images[-1])
    assert distance(draw(engine, PROMPT, **other, **fields), theirs) > 1


@pytest.mark.parametrize(
    ("name", "images", "options"),
    [("kontext", [WIDE], {"max_area": 48 * 32}), ("qwen-image-edit-2511", [WIDE, TALL], QWEN)],
)
def test_the_same_with_references_of_less_than_a_megapixel(
    family, monkeypatch, name, images, options
):
    monkeypatch.setattr(kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(64, 96), (80, 80), (96, 64)])
    monkeypatch.setattr(qwen, "VAE_IMAGE_SIZE", 96 * 96)
    monkeypatch.setattr(qwen, "CONDITION_IMAGE_SIZE", 64 * 64)
    test_an_instruction_matches_its_pipeline(family, name, images, options)


def test_without_a_size_flux2_draws_the_size_that_its_pipeline_does(family):
    _, pipeline, engine = family("klein")
    both = {"num_inference_steps": 2, "guidance_scale": 1.0}
    theirs = oracle(pipeline, prompt=PROMPT, image=Image.fromarray(WIDE), **both)
    assert distance(draw(engine, PROMPT, **uploads(WIDE), **both), theirs) <= 1


@pytest.mark.parametrize(
    ("name", "size"),
    [pytest.param("flux-dev", (296, 220), marks=pytest.mark.slow), ("sd3", (36, 28))],
)
def test_a_phone_photo_gets_a_size_in_its_shape(family, name, size):
    photo = encoded(Image.fromarray(scene()).resize((4032, 3024)), "JPEG")
    assert family(name).engine.prepare(job(image=photo), []).settings.size == size


def test_edits_and_new_images_in_one_batch_keep_their_solo_pictures(family):
    engine, fields = family("klein").engine, {"size": (32, 32), "num_inference_steps": 2}
    given = [{}, uploads(WIDE), uploads(255 - WIDE), uploads(TALL, WIDE)]
    jobs = [job(id=str(i), **each, **fields) for i, each in enumerate(given)]
    logs = run(engine, *jobs)
    for each, log in zip(jobs, logs, strict=True):
        assert distance(pixels(log[0].data), pixels(run(engine, each)[0][0].data)) <= 1
    assert [pictures(log)[0].reference_tokens for log in logs] == [0, 425, 425, 425 + 352]


def test_both_passes_of_guidance_share_a_references_latents(family, monkeypatch):
    engine = family("klein-base").engine
    images = watch(monkeypatch, engine.family.autoencoder, "encode")
    assert engine.prepare(job(**uploads(WIDE, TALL)), []).uncond is not None
    assert len(images) == 2


def test_a_mask_confines_an_instruction(family):
    edited = draw(family("klein").engine, PROMPT, **uploads(scene()), mask=encoded(hole()))
    assert distance(edited[:, 16:], scene()[:, 16:]) == 0
    assert distance(edited[:, :16], scene()[:, :16]) > 30


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("kontext", uploads(WIDE, TALL), "1 image at most"),
        ("klein", uploads(*[WIDE] * 11), "10 images at most"),
        ("klein", uploads(scene(900, 20)), "Crop it"),
        ("qwen-image-edit-2511", {}, "only edits"),
    ],
)
def test_references_that_a_model_cannot_take_are_refused(family, name, fields, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        family(name).engine.prepare(job(**fields), [])
    assert refusal.value.failure.param == "image"
