"""Sixteen `demo` requests through HTTP and Redis, beside diffusers: python -m benchmarks.demo_speed

Every side draws the same prompts, steps, guidance and seeds, and ends with PNG files. No prompt
is repeated, so none is cached. "mixed" varies steps and guidance, which diffusers cannot batch.
"""

import base64
import io
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
import typer
from diffusers import SD3Transformer2DModel, StableDiffusion3Pipeline
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.running import temporary_cluster
from latentgate_models.loader.hub import DEMO
from latentgate_models.training.data import COLOURS, GARMENTS
from tests.image.drawing import distance, pixels

REQUESTS = 16
PAIRS = list(product(COLOURS, GARMENTS))
Requests = list[dict[str, Any]]


def workload(mixed: bool, first: int) -> Requests:
    return [
        {
            "prompt": "a {} {} {}".format(*PAIRS[13 * i % len(PAIRS)], i),
            "seed": i,
            "num_inference_steps": (12, 16, 24, 28)[i % 4] if mixed else 20,
            "guidance_scale": (2.0, 3.0, 4.0)[i % 3] if mixed else 3.0,
        }
        for i in range(first, first + REQUESTS)
    ]


def demo_pipeline() -> Any:
    pipeline = StableDiffusion3Pipeline.from_pretrained(DEMO, text_encoder_3=None, tokenizer_3=None)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_variant(folder: Path, **config: int) -> Any:
    """`demo` with another transformer, of random weights. Returns its pipeline."""
    pipeline = demo_pipeline()
    torch.manual_seed(0)
    pipeline.transformer = SD3Transformer2DModel.from_config(pipeline.transformer.config, **config)
    pipeline.save_pretrained(folder)
    shutil.copy(DEMO / "generation_config.json", folder)
    return pipeline


def main(rounds: int = 7) -> None:
    pipeline = demo_pipeline()

    def at_once(requests: Requests) -> list[bytes]:
        images = pipeline(
            [request["prompt"] for request in requests],
            generator=[torch.Generator().manual_seed(request["seed"]) for request in requests],
            num_inference_steps=requests[0]["num_inference_steps"],
            guidance_scale=requests[0]["guidance_scale"],
            max_sequence_length=0,  # its default would add 256 tokens that we do not compute
        ).images
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            image.save(file, "png")
        return [file.getvalue() for file in files]

    def in_turn(requests: Requests) -> list[bytes]:
        return [at_once([request])[0] for request in requests]

    with (
        temporary_cluster() as cluster,
        ThreadPoolExecutor(REQUESTS) as pool,
    ):
        redis = cluster.redis()
        cluster.worker(redis.url, "demo")
        gateway = cluster.gateway(redis.url)
        gateway.wait_for_workers("demo")

        def ask(request: dict[str, Any]) -> bytes:
            reply = gateway.http.post("/v1/images/generations", json=request)
            return base64.b64decode(reply.raise_for_status().json()["data"][0]["b64_json"])

        ours = {"latentgate, concurrent": lambda requests: list(pool.map(ask, requests))}
        firsts = count(0, REQUESTS)
        for mixed in (False, True):
            sides = ours | {"diffusers, in turn": in_turn}
            sides |= {} if mixed else {"diffusers, one batch": at_once}
            print("mixed" if mixed else "uniform")
            compare(sides, [workload(mixed, next(firsts)) for _ in range(1 + rounds)])


def compare(sides: dict[str, Callable[[Requests], list[bytes]]], rounds: list[Requests]) -> None:
    """Sides take turns, so that each meets the same machine. The first round warms them up."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for requests in rounds:
        results = []
        for name, side in sides.items():
            time.sleep(0.1)  # until the last side's threads have stopped spinning
            began = time.perf_counter()
            results.append(side(requests))
            rates[name].append(len(requests) / (time.perf_counter() - began))
        for first, *others in zip(*results, strict=True):
            assert all(distance(pixels(first), pixels(other)) <= 2 for other in others)
    ours = statistics.median(next(iter(rates.values()))[1:])
    for name, (_, *warm) in rates.items():
        median = statistics.median(warm)
        print(
            f"  {name}: {median:.3g} images/s ({min(warm):.3g} to {max(warm):.3g}); "
            f"latentgate is {ours / median:.2f}x"
        )
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        side(requests)  # diffusers', whose products torch can count
    print(f"  latentgate: {ours * counter.get_total_flops() / len(requests) / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    typer.run(main)
