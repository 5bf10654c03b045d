"""A 64M-parameter DiT at 256 tokens, beside diffusers: python -m benchmarks.image_dit

It is `demo` with a larger transformer of random weights, drawing 128 px in 8 guided steps.
"""

import base64
import io
from typing import Any

import torch

from benchmarks.demo_speed import Requests, compare, save_variant
from benchmarks.running import serve, temporary_cluster
from tests.processes import Cluster

SIZE = {"num_layers": 7, "num_attention_heads": 8, "attention_head_dim": 64}
SHAPE = {"caption_projection_dim": 512, "sample_size": 32, "pos_embed_max_size": 16}


def measure(cluster: Cluster, stored: torch.dtype) -> None:
    """diffusers computes in float32, whatever the checkpoint holds."""
    pipeline = save_variant(folder := cluster.folder / "model", **SIZE | SHAPE)
    pipeline.transformer.type(stored).save_pretrained(folder / "transformer")
    print(f"{pipeline.transformer.float().num_parameters() / 1e6:.0f}M parameters in {stored}")
    server = serve(cluster, model=folder)

    def theirs(requests: Requests) -> list[bytes]:
        [request], file = requests, io.BytesIO()
        options: dict[str, Any] = {"height": 128, "width": 128, "max_sequence_length": 0}
        noise = torch.Generator().manual_seed(request["seed"])
        settings = {name: value for name, value in request.items() if name != "seed"}
        pipeline(**settings, **options, generator=noise).images[0].save(file, "png")
        return [file.getvalue()]

    def ours(requests: Requests) -> list[bytes]:
        reply = server.http.post("/v1/images/generations", json=requests[0]).raise_for_status()
        return [base64.b64decode(reply.json()["data"][0]["b64_json"])]

    usual = {"num_inference_steps": 8, "guidance_scale": 3.0}
    rounds = [[usual | {"prompt": f"a red bag {i}", "seed": i}] for i in range(4)]
    compare({"latentgate": ours, "diffusers": theirs}, rounds)


if __name__ == "__main__":
    for stored in torch.float16, torch.float32:
        with temporary_cluster() as cluster:
            measure(cluster, stored)
