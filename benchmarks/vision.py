"""A photograph through HTTP, beside transformers' `generate`: `python -m benchmarks.vision`.

`served` also reports how a text stream fares while the photograph is encoded.
"""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.running import run_parts, serve
from latentgate_models.cgroup import usable_cores
from latentgate_models.loader.hub import locate
from tests.processes import Cluster
from tests.vision.checkpoints import generate, shown, user
from tests.vision.test_smolvlm import MODEL, PHOTOS, QUESTION

TOKENS = 64


def served(cluster: Cluster) -> None:
    server = serve(cluster, model=MODEL)

    def stream(messages: list[dict], tokens: int, salt: str = "") -> Any:
        return server.openai.chat.completions.create(
            model=MODEL,
            messages=messages,
            temperature=0,
            max_tokens=tokens,
            logprobs=True,  # so that every token is a chunk
            stream=True,
            extra_body={"ignore_eos": True, "cache_salt": salt},
        )

    for name, question in ("a new photograph", QUESTION), ("another question", "Where is this?"):
        began, chunks = time.perf_counter(), stream(shown(PHOTOS[0], question), TOKENS)
        tokens = [(time.perf_counter() - began, c.choices[0].delta.content or "") for c in chunks]
        (first, _), (last, _), text = tokens[1], tokens[-1], "".join(t for _, t in tokens)
        print(f"latentgate, {name}: first token {first:.2f} s, all {last:.2f} s: {text!r}")

    with ThreadPoolExecutor() as pool, stream([user("Tell me a long story.")], 4000) as story:
        alone = [time.perf_counter() for _ in zip(range(100), story, strict=False)][2:]
        # A response begins when its image is encoded, and its first token follows the prefill.
        opened = pool.submit(stream, shown(PHOTOS[0], QUESTION), 1, "new")
        encoding, prefill, answer = alone[-1:], [], None
        for _ in story:
            (prefill if answer else encoding).append(time.perf_counter())
            if not answer and opened.done():
                answer, prefill = pool.submit(list, opened.result()), encoding[-2:]
                del encoding[-1]
            if answer and answer.done():
                break
    for name, times in ("alone", alone), ("while encoding", encoding), ("in the prefill", prefill):
        gaps = [1000 * (b - a) for a, b in pairwise(times)]
        print(
            f"a stream, {name} ({times[-1] - times[0]:.1f} s): {len(gaps) / sum(gaps) * 1000:.0f} "
            f"tokens/s, median pause {median(gaps):.0f} ms, longest {max(gaps):.0f} ms"
        )


def library(_: Cluster) -> None:
    torch.set_num_threads(usable_cores())
    folder, messages = locate(MODEL), [user(Image.open(io.BytesIO(PHOTOS[0])), QUESTION)]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, passes = AutoProcessor.from_pretrained(folder), []
    model.lm_head.register_forward_hook(lambda *_: passes.append(time.perf_counter()))
    began = time.perf_counter()
    text = processor.decode(generate(model, processor, messages, TOKENS)[1])
    first, last = passes[0] - began, passes[-1] - began
    print(f"transformers, float32: first token {first:.2f} s, all {last:.2f} s: {text!r}")


if __name__ == "__main__":
    run_parts(served, library)
