"""The checkpoint in the package."""

import numpy as np
import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from transformers import CLIPVisionModelWithProjection

from latentgate_models.image.load import load_image_engine
from latentgate_models.loader.hub import DEMO
from latentgate_models.training.data import COLOURS, HELD_OUT
from tests.image.drawing import distance, draw, job, pictures, pixels, run


@pytest.fixture(scope="module")
def engine():
    return load_image_engine(DEMO)


@pytest.fixture(scope="module")
def pipeline():
    return StableDiffusion3Pipeline.from_pretrained(DEMO, text_encoder_3=None, tokenizer_3=None)


def hue(image):
    mean = np.asarray(image).mean((0, 1))
    return max(COLOURS, key=lambda name: mean @ COLOURS[name] / np.linalg.norm(COLOURS[name]))


def test_it_fits_in_12_mb():
    assert sum(file.stat().st_size for file in DEMO.rglob("*") if file.is_file()) < 12e6


@pytest.mark.parametrize("negative", [None, "a white coat"])
def test_matches_the_sd3_pipeline(engine, pipeline, negative):
    theirs = pipeline(
        "a red sneaker",
        negative_prompt=negative,
        generator=torch.Generator().manual_seed(7),
        num_inference_steps=20,
        guidance_scale=3.0,
        max_sequence_length=0,
    ).images[0]
    assert distance(draw(engine, "a red sneaker", negative_prompt=negative), theirs) <= 1


def test_the_pipelines_own_defaults_work_too(pipeline):
    image = pipeline("blue trousers", generator=torch.Generator().manual_seed(0)).images[0]
    assert hue(image) == "blue"
    assert np.asarray(image)[:, :6].mean() < 5, "trousers leave the sides black"


@pytest.mark.parametrize(("colour", "garment"), HELD_OUT)
def test_it_colours_pairs_it_never_saw_and_passes_over_other_words(engine, colour, garment):
    assert hue(draw(engine, f"Please draw me a nice {colour} {garment}!")) == colour


def test_classifier_guidance_steers_each_row_by_itself(engine):
    fields = {"guidance_scale": 1, "num_inference_steps": 10, "n": 8}
    jobs = [job("a bag", id=str(w), clip_guidance_scale=w, **fields) for w in (0, 1)]
    plain, steered = ([pixels(p.data) for p in pictures(log)] for log in run(engine, *jobs))
    assert distance(plain[0], draw(engine, "a bag", **fields | {"n": 1})) <= 1
    assert (
        distance(steered[0], draw(engine, "a bag", clip_guidance_scale=1, **fields | {"n": 1})) <= 1
    )

    tower = CLIPVisionModelWithProjection.from_pretrained(DEMO / "image_tower").float()
    text = engine.family.text_encoders[0].encode("a bag").text_embeds

    def likeness(images):
        batch = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        return torch.cosine_similarity(tower(batch).image_embeds, text).mean().item()

    assert likeness(steered) > likeness(plain) + 0.02
