"""What LoRA adapters cost an image request: python -m benchmarks.image_lora

An engine with no adapters is timed in turn with one that has two, of rank 16: one of attention's
projections, and one of every linear layer of the blocks. Weights are random, but for `demo`'s.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a worker

import diffusers
import torch
from safetensors.torch import save_file

from benchmarks.running import in_turn
from latentgate_models.contract.image import Lora
from latentgate_models.image.load import load_image_engine
from latentgate_models.loader.hub import DEMO
from tests.image import checkpoints
from tests.image.drawing import draw

RANK = 16
ADAPTED = {"attention": ".attn.", "every layer": "blocks."}


def save_adapter(file: Path, network: Any, part: str, rank: int = RANK) -> Path:
    tensors = {}
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and part in name:
            tensors[f"transformer.{name}.lora_A.weight"] = torch.randn(rank, layer.in_features)
            tensors[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, rank)
    save_file({name: tensor / 50 for name, tensor in tensors.items()}, file)
    return file


def measure(title: str, folder: Path, network: Any, rounds: int, **fields: Any) -> None:
    threads = torch.get_num_threads()  # a tiny model takes them from torch as it loads
    with tempfile.TemporaryDirectory() as scratch:
        loras = {
            name: save_adapter(Path(scratch, f"{name}.safetensors"), network, part)
            for name, part in ADAPTED.items()
        }
        plain = load_image_engine(folder)
        torch.set_num_threads(threads)
        adapted = load_image_engine(folder, loras=loras)
    cases = {"plain": partial(draw, plain, **fields), "without": partial(draw, adapted, **fields)}
    cases |= {name: partial(draw, adapted, lora=(Lora(name, 0.8),), **fields) for name in ADAPTED}
    in_turn(cases, 1)
    seconds = in_turn(cases, rounds)
    shares = (f"{name} {seconds['plain'] / seconds[name]:.0%}" for name in list(cases)[1:])
    print(f"{title}: {seconds['plain'] * 1000:.0f} ms plain; of its speed, {', '.join(shares)}")
    torch.set_num_threads(threads)


def wide(name: str) -> Any:
    """Two blocks of each kind, 768 wide."""
    pipeline = checkpoints.BUILDERS[name]()
    config = dict(pipeline.transformer.config) | {"num_layers": 2}
    if name == "sd3.5":
        config |= {"num_attention_heads": 12, "attention_head_dim": 64}
        config |= {"caption_projection_dim": 768}
    else:
        config |= {"num_attention_heads": 12, "attention_head_dim": 64, "num_single_layers": 2}
        config |= {"axes_dims_rope": (16, 24, 24)}
    config.pop("_use_default_values", None)
    pipeline.transformer = type(pipeline.transformer).from_config(config)
    return pipeline


def main() -> None:
    network = diffusers.SD3Transformer2DModel.from_pretrained(DEMO / "transformer")
    measure("demo, 128 wide", DEMO, network, 41, num_inference_steps=20)
    for name in "sd3.5", "flux-schnell":
        with tempfile.TemporaryDirectory() as folder:
            network = checkpoints.save(partial(wide, name), folder).transformer
            measure(
                f"{name}, 768 wide", Path(folder), network, 5, num_inference_steps=1, size=(64, 64)
            )


if __name__ == "__main__":
    main()
