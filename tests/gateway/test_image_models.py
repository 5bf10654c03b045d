"""An editing model and a pipeline with no family, through real workers and the `openai` client."""

import base64

import pytest
from PIL import Image

from tests.image import checkpoints
from tests.image.drawing import distance, encoded, pixels
from tests.image.test_edits import TALL, WIDE
from tests.image.test_families import oracle
from tests.image.test_pipelines import auraflow

pytestmark = pytest.mark.slow


def test_an_instruction_with_two_images(cluster, tmp_path):
    pipeline, both = checkpoints.save("klein", tmp_path / "klein"), {"guidance_scale": 1.0}
    server = cluster.serve("--model", tmp_path / "klein")
    images = [encoded(WIDE), encoded(TALL)]
    reply = server.openai.images.edit(prompt="join", image=images, extra_body={"seed": 7})
    given = [Image.fromarray(WIDE), Image.fromarray(TALL)]
    theirs = oracle(pipeline, prompt="join", image=given, num_inference_steps=4, **both)
    assert distance(pixels(base64.b64decode(reply.data[0].b64_json)), theirs) <= 1


def test_a_pipelines_stream_outlives_its_worker(cluster, tmp_path):
    pipeline, redis = checkpoints.save(auraflow, folder := tmp_path / "aura"), cluster.redis()
    first, gateway = cluster.worker(redis.url, folder), cluster.gateway(redis.url)
    gateway.wait_for_workers(str(folder))
    assert "AuraFlowPipeline runs this model" in first.output()
    both = {"prompt": "a cab", "width": 32, "height": 32, "num_inference_steps": 400}
    fields = both | {"seed": 7, "progress": True}
    stream = gateway.openai.images.generate(prompt="", stream=True, extra_body=fields)
    events = [next(stream)]
    first.kill()
    cluster.worker(redis.url, folder)
    *progress, last = events + list(stream)
    assert [event.step for event in progress] == list(range(1, 401))
    assert distance(pixels(base64.b64decode(last.b64_json)), oracle(pipeline, **both)) <= 1
