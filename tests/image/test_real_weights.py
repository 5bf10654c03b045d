"""Published checkpoints, against diffusers."""

import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from latentgate_models.image.load import load_image_engine
from latentgate_models.image.vae import tiling
from latentgate_models.image.vae.encode_decode import Vae
from latentgate_models.loader.hub import locate
from tests.image.drawing import distance, draw, scene


@pytest.fixture(scope="module")
def cifar():
    return load_image_engine(locate("google/ddpm-cifar10-32"))


@pytest.mark.parametrize(
    ("sampler", "kind"),
    [
        (None, d.DDPMScheduler),
        ("ddim", d.DDIMScheduler),
        ("dpmpp_2m", d.DPMSolverMultistepScheduler),
    ],
)
def test_cifar_matches_diffusers_schedulers(cifar, sampler, kind):
    scheduler = kind.from_pretrained(locate("google/ddpm-cifar10-32"))
    pipeline = d.DDPMPipeline(cifar.family.network, scheduler)
    theirs = pipeline(generator=torch.Generator().manual_seed(7), num_inference_steps=10).images[0]
    assert distance(draw(cifar, sampler=sampler, num_inference_steps=10), theirs) <= 1


@pytest.fixture(scope="module")
def decoded():
    """A picture whose regions differ, as is hardest for tiles: its VAE, latents and pixels."""
    autoencoder = Vae(d.AutoencoderKL.from_pretrained(locate("stabilityai/sd-vae-ft-mse")))
    picture = Image.fromarray(scene(328, 256))
    picture.paste(Image.effect_mandelbrot((150, 150), (-2, -1.5, 1, 1.5), 30), (160, 10))
    picture.paste(Image.fromarray(scene(16, 16).repeat(2, 0)).resize((90, 120)), (20, 120))
    with torch.inference_mode():
        latents = autoencoder.encode(
            torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
        )
        return autoencoder, latents, autoencoder.decode(latents).clamp(-1, 1)


def decibels(ours, whole):
    return (10 * torch.log10(4 / (ours.clamp(-1, 1) - whole).square().mean())).item()


@pytest.mark.slow
@torch.inference_mode()
def test_tiled_decoding_is_within_35_db_of_whole(decoded, monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 2**20)
    autoencoder, latents, whole = decoded
    tiled = tiling.decode_in_tiles(autoencoder.vae, latents / autoencoder.vae.config.scaling_factor)
    print(f"tiled decoding: {decibels(tiled, whole):.1f} dB")
    assert 35 < decibels(tiled, whole) < float("inf")


@torch.inference_mode()
def test_a_preview_looks_like_the_picture_scaled_down(decoded):
    autoencoder, latents, whole = decoded
    print(f"preview: {decibels(autoencoder.preview(latents), F.avg_pool2d(whole, 8)):.1f} dB")
    assert decibels(autoencoder.preview(latents), F.avg_pool2d(whole, 8)) > 18
