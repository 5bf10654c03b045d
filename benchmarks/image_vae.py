"""A real VAE on the CPU kernels, beside diffusers: python -m benchmarks.image_vae"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a worker

import torch
import typer
from diffusers import AutoencoderKL
from torch import Tensor

from benchmarks.running import peak_mb, timed
from latentgate_models.image.io import files
from latentgate_models.image.vae import encode_decode
from latentgate_models.image.vae.cpu import use_kernels
from latentgate_models.image.vae.encode_decode import Vae
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.vector import HAS_BF16
from tests.image.drawing import scene


def picture(side: int) -> Tensor:
    return torch.from_numpy(scene(side, side)).permute(2, 0, 1)[None] / 127.5 - 1


def load(case: str) -> Vae:
    """diffusers' module is given the memory format that is fastest, channels last."""
    dtype = torch.bfloat16 if case == "diffusers bfloat16" else torch.float32
    vae = AutoencoderKL.from_pretrained(locate("stabilityai/sd-vae-ft-mse"), torch_dtype=dtype)
    autoencoder = Vae(vae.requires_grad_(False))
    autoencoder.tiled = case == "torch in tiles"
    if case.startswith("latentgate"):
        autoencoder.on_kernels = use_kernels(vae, "none" if case.endswith("none") else "auto")
    return autoencoder


def measure(work: Callable[[], Tensor]) -> tuple[Tensor, float, int]:
    """The result, seconds, and the megabytes that it needs beyond the weights."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_mb(os.getpid())
    return *timed(work), peak_mb(os.getpid()) - before


@torch.inference_mode()
def main(side: int = 512, direction: str = "decode", tiles: bool = False) -> None:
    """`direction` is decode or encode. `tiles` adds what a GPU does with a large image."""
    cases = ["latentgate", "latentgate --quantize none"]
    cases += ["torch in tiles"] * tiles + ["diffusers bfloat16"] * HAS_BF16 + ["diffusers float32"]
    given, results = picture(side), {}
    for case in cases:
        autoencoder = load(case)
        encode_decode.WHOLE_PIXELS = side**2
        small = autoencoder.encode(picture(128 if case == cases[0] else 32))
        if direction == "decode" and case == cases[0]:
            given = small.tile(side // 128, side // 128)
        autoencoder.decode(small[..., :4, :4])
        results[case] = measure(partial(getattr(autoencoder, direction), given))
    expected = results["diffusers float32"][0]
    for case, (result, seconds, megabytes) in results.items():
        error = f"{(result - expected).std() / expected.std():.2%} of the latents' spread"
        if direction == "decode":
            levels = 127.5 * (result.clamp(-1, 1) - expected.clamp(-1, 1)).abs()
            error = f"{levels.max():.2f} of 255 at most, {levels.mean():.2f} on average"
        print(f"{case}: {seconds:.1f} s, {megabytes} MB; off by {error}")
    if direction == "decode":
        first, *later = (
            timed(lambda: files.write(autoencoder.preview(given)[0], "png", 100))[1]
            for _ in range(4)
        )
        print(f"three previews: {sum(later) * 1000:.1f} ms, after a first of {first * 1000:.0f} ms")


if __name__ == "__main__":
    typer.run(main)
