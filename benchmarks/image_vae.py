"""Previews and tiled decoding on a real VAE: python -m benchmarks.image_vae"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import typer
from diffusers import AutoencoderKL
from torch import Tensor

from latentgate_models.checkpoint import locate
from latentgate_models.image import files
from latentgate_models.image.codec import Vae
from latentgate_models.image.tiling import decode_in_tiles
from tests.image.drawing import scene


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def load(side: int) -> tuple[Vae, Tensor]:
    """A small picture's latents are repeated, so that encoding does not set the peak of memory."""
    codec = Vae(AutoencoderKL.from_pretrained(locate("stabilityai/sd-vae-ft-mse")))
    picture = torch.from_numpy(scene(128, 128)).permute(2, 0, 1)[None] / 127.5 - 1
    return codec, codec.encode(picture).tile(side // 128, side // 128)


@torch.inference_mode()
def decode(side: int, tiled: bool) -> tuple[np.ndarray, float, float]:
    """Pixels, seconds, and the gigabytes that decoding added to this process's peak."""
    codec, latents = load(side)
    raw = latents / codec.vae.config.scaling_factor
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pixels, seconds = timed(
        lambda: decode_in_tiles(codec.vae, raw) if tiled else codec.vae.decode(raw).sample
    )
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return pixels.clamp(-1, 1).numpy(), seconds, grown / 2**20


def main(side: int = 1024) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        whole, tiled = (pool.apply(decode, (side, each)) for each in (False, True))
    for name, (_, seconds, gigabytes) in {"whole": whole, "tiled": tiled}.items():
        print(f"{side} px {name}: {seconds:.1f} s, {gigabytes:.2f} GB")
    print(f"tiled against whole: {10 * np.log10(4 / np.mean((whole[0] - tiled[0]) ** 2)):.1f} dB")

    with torch.inference_mode():
        codec, latents = load(side)
        first, *later = (
            timed(lambda: files.write(codec.preview(latents)[0], "png", 100))[1] for _ in range(4)
        )
    print(f"three previews: {sum(later) * 1000:.1f} ms, {sum(later) / whole[1]:.3%} of one decode")
    print(f"a worker's first preview, which fits the colours: {first * 1000:.0f} ms")


if __name__ == "__main__":
    typer.run(main)
