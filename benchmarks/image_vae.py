"""Previews and tiling on a real VAE: python -m benchmarks.image_vae"""

import multiprocessing
import os

import numpy as np
import torch
import typer
from diffusers import AutoencoderKL
from torch import Tensor

from benchmarks.running import peak_mb, timed
from latentgate_models.image.io import files
from latentgate_models.image.vae import encode_decode
from latentgate_models.image.vae.encode_decode import Vae
from latentgate_models.loader.hub import locate
from tests.image.drawing import scene


def picture(side: int) -> Tensor:
    return torch.from_numpy(scene(side, side)).permute(2, 0, 1)[None] / 127.5 - 1


def load(side: int) -> tuple[Vae, Tensor]:
    """A small picture's latents are repeated, so that encoding does not set the peak of memory."""
    autoencoder = Vae(AutoencoderKL.from_pretrained(locate("stabilityai/sd-vae-ft-mse")))
    return autoencoder, autoencoder.encode(picture(128)).tile(side // 128, side // 128)


@torch.inference_mode()
def measure(direction: str, side: int, tiled: bool) -> tuple[np.ndarray, float, float]:
    """The result, seconds, and the gigabytes that it added to this process's peak."""
    autoencoder, latents = load(side)
    encode_decode.WHOLE_PIXELS = 0 if tiled else side**2
    given = latents if direction == "decode" else picture(side)
    before = peak_mb(os.getpid())
    result, seconds = timed(getattr(autoencoder, direction), given)
    result = result.clamp(-1, 1) if direction == "decode" else result
    return result.numpy(), seconds, (peak_mb(os.getpid()) - before) / 1024


def main(side: int = 1024, direction: str = "decode") -> None:
    """`direction` is decode or encode."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        whole, tiled = (pool.apply(measure, (direction, side, each)) for each in (False, True))
    for name, (_, seconds, gigabytes) in {"whole": whole, "tiled": tiled}.items():
        print(f"{side} px {name}: {seconds:.1f} s, {gigabytes:.2f} GB")
    error = np.mean((whole[0] - tiled[0]) ** 2)
    if direction == "encode":
        print(f"tiled against whole: {np.sqrt(error) / whole[0].std():.2%} of the latents' spread")
        return
    print(f"tiled against whole: {10 * np.log10(4 / error):.1f} dB")

    with torch.inference_mode():
        autoencoder, latents = load(side)
        first, *later = (
            timed(lambda: files.write(autoencoder.preview(latents)[0], "png", 100))[1]
            for _ in range(4)
        )
    print(f"three previews: {sum(later) * 1000:.1f} ms, {sum(later) / whole[1]:.3%} of one decode")
    print(f"a worker's first preview, which fits the colours: {first * 1000:.0f} ms")


if __name__ == "__main__":
    typer.run(main)
