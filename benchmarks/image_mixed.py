"""Sixteen mixed requests to a small Z-Image and Qwen-Image: python -m benchmarks.image_mixed

They go through HTTP and Redis at once, and through diffusers in turn. Prompts, their lengths, steps
and guidance differ, and no prompt is repeated. Weights are random, and every picture is compared.
"""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import typer

from benchmarks.demo_speed import REQUESTS, Requests, compare
from benchmarks.running import serve, temporary_cluster
from tests.image import checkpoints

SIDE = 128  # 64 tokens
SIZES = {"layers": 4, "heads": 4, "head_dim": 64, "encoder": (4, 128, 2)}


def z_image() -> Any:
    autoencoder = checkpoints.vae(levels=4, latent_channels=16, shift_factor=0.1159)
    return checkpoints.z_image(**SIZES, autoencoder=autoencoder)


# name -> (builder, what its pipeline calls the guidance scale)
MODELS = {
    "z-image": (z_image, "guidance_scale"),
    "qwen-image": (partial(checkpoints.qwen_image, **SIZES, vae_width=4), "true_cfg_scale"),
}


def workload(first: int) -> Requests:
    return [
        {
            "prompt": f"{i}, " + "a red bag " * (1 + 3 * i % 7),
            "negative_prompt": "blurred",
            "seed": i,
            "width": SIDE,
            "height": SIDE,
            "num_inference_steps": (4, 6, 8, 10)[i % 4],
            "guidance_scale": (0.0, 3.0, 4.0)[i % 3],
        }
        for i in range(first, first + REQUESTS)
    ]


def in_turn(pipeline: Any, guidance: str, requests: Requests) -> list[bytes]:
    files = [io.BytesIO() for _ in requests]
    for request, file in zip(map(dict, requests), files, strict=True):
        request[guidance] = request.pop("guidance_scale")
        noise = torch.Generator().manual_seed(request.pop("seed"))
        pipeline(**request, generator=noise).images[0].save(file, "png")
    return [file.getvalue() for file in files]


def at_once(server: Any, requests: Requests) -> list[bytes]:
    def ask(request: dict[str, Any]) -> bytes:
        reply = server.http.post("/v1/images/generations", json=request).raise_for_status()
        return base64.b64decode(reply.json()["data"][0]["b64_json"])

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(ask, requests))


def main(only: str = ",".join(MODELS), rounds: int = 3) -> None:
    for name in only.split(","):
        build, guidance = MODELS[name]
        with temporary_cluster() as cluster:
            pipeline = checkpoints.save(build, folder := cluster.folder / name)
            print(f"{name}, {pipeline.transformer.num_parameters() / 1e6:.0f}M parameters")
            sides: Any = {
                "latentgate, concurrent": partial(at_once, serve(cluster, model=folder)),
                "diffusers, in turn": partial(in_turn, pipeline, guidance),
            }
            compare(sides, [workload(REQUESTS * i) for i in range(1 + rounds)])


if __name__ == "__main__":
    typer.run(main)
