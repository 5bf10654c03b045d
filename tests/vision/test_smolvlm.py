"""Real weights and photographs, through the `openai` client and Redis, against transformers."""

import io
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from itertools import islice

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from latentgate_models.loader.hub import locate
from tests.processes import eventually
from tests.vision.checkpoints import generate, png, shown, user

pytestmark = pytest.mark.slow

MODEL, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 40
PHOTOS = [
    (files("sklearn.datasets.images") / f"{name}.jpg").read_bytes() for name in ("china", "flower")
]
BAND = 0, 130, 640, 290  # of a photograph: it makes 5 tiles, where the whole makes 13
QUESTION = "Describe this picture in detail."
BANDS = [png(Image.open(io.BytesIO(photo)).crop(BAND)) for photo in PHOTOS]


@pytest.fixture(scope="module")
def expected():
    folder = locate(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, texts = AutoProcessor.from_pretrained(folder, backend="pil"), []
    for photo in BANDS:
        tokens = generate(
            model, processor, [user(Image.open(io.BytesIO(photo)), QUESTION)], TOKENS
        )[1]
        assert processor.tokenizer.eos_token_id not in tokens
        texts.append(processor.decode(tokens).removeprefix(" "))
    assert "flower" in texts[1] and "flower" not in texts[0]
    return texts


@pytest.mark.timeout(900)
def test_alone_batched_and_across_a_worker_s_death(cluster, expected):
    url = cluster.redis().url
    worker, server = cluster.worker(url, MODEL, "--quantize", "none"), cluster.gateway(url)
    server.wait_for_workers(MODEL)

    def stream(photo, **options):
        chunks = server.openai.chat.completions.create(
            model=MODEL,
            messages=shown(photo, QUESTION),
            temperature=0,
            max_tokens=TOKENS,
            stream=True,
            **options,
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    def text(photo):
        return "".join(stream(photo)).removeprefix(" ")

    assert list(map(text, BANDS)) == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, BANDS * 2)) == expected * 2
    begun = list(islice(rest := stream(BANDS[1]), 4))
    worker.kill()
    eventually(lambda: server.metric("latentgate_jobs", state="running") == 1)
    cluster.worker(url, MODEL, "--quantize", "none")
    assert "".join([*begun, *rest]).removeprefix(" ") == expected[1]
