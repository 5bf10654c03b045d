import diffusers as d
import pytest
import torch

from latentgate_models.image.vae import encode_decode, tiling
from latentgate_models.image.vae.cpu import BLOCKS, use_kernels
from latentgate_models.ops.cpu.conv.backend import ConvOps, Filter


def in_tiles(monkeypatch, run, widest_layer):
    """What `run` gives in tiles, having checked that they are small."""
    heights = []
    with (
        monkeypatch.context() as patch,
        widest_layer.register_forward_hook(lambda _, __, output: heights.append(output.shape[2])),
    ):
        patch.setattr(encode_decode, "WHOLE_PIXELS", 100 * 100)
        patch.setattr(tiling, "TILE", 8 * 300 * 15)
        tiled = run()
    assert max(heights) < 20
    return tiled


@pytest.mark.parametrize("name", ["sd3", "klein"])
@torch.inference_mode()
def test_a_large_image_is_decoded_and_encoded_in_bounded_pieces(family, monkeypatch, name):
    autoencoder = family(name).engine.family.autoencoder
    torch.manual_seed(0)
    latents, pixels = torch.randn(2, *autoencoder.shape((300, 100))), torch.randn(2, 3, 100, 300)
    whole = autoencoder.decode(latents)
    tiled = in_tiles(
        monkeypatch, lambda: autoencoder.decode(latents), autoencoder.vae.decoder.conv_out
    )
    assert (tiled - whole).std() < 0.02 * whole.std()
    assert autoencoder.preview(latents).shape == (2, 3, 50, 150)
    assert torch.equal(autoencoder.decode(latents), whole)

    whole = autoencoder.encode(pixels)
    tiled = in_tiles(
        monkeypatch, lambda: autoencoder.encode(pixels), autoencoder.vae.encoder.conv_in
    )
    assert (tiled - whole).abs().max() < 0.05 * whole.std()


def test_grey_models_give_and_take_rgb():
    autoencoder, grey = (
        encode_decode.Autoencoder(1, scale=0.5, shift=0.5),
        torch.linspace(-1, 1, 4).expand(1, 3, 4, 4),
    )
    assert autoencoder.encode(grey).shape == (1, 1, 4, 4)
    torch.testing.assert_close(autoencoder.decode(autoencoder.encode(grey)), grey)


def wide_vae(kind):
    torch.manual_seed(0)
    if kind == "qwen":
        return encode_decode.FrameVae(d.AutoencoderKLQwenImage(64, 16, [1, 2], 1, [], [True]))
    blocks = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
    blocks |= {"down_block_types": BLOCKS[:1] * 2, "up_block_types": BLOCKS[1:] * 2}
    if kind == "flux2":
        return encode_decode.PatchVae(d.AutoencoderKLFlux2(**blocks))
    return encode_decode.Vae(d.AutoencoderKL(**blocks))


@pytest.mark.parametrize(
    ("kind", "precision", "error"),
    [("kl", "none", 1e-4), ("kl", "auto", 2e-3), ("flux2", "auto", 2e-3), ("qwen", "none", 1e-4)],
)
def test_the_kernels_decode_and_encode_as_diffusers_does(kind, precision, error):
    autoencoder = wide_vae(kind)
    for name, weight in autoencoder.vae.requires_grad_(False).named_parameters():
        if "norm" in name:
            weight += torch.randn_like(weight) / 3
    # Sides that are not whole tiles, and a width of more than one task.
    latents, pixels = torch.randn(2, *autoencoder.shape((44, 36))), torch.randn(2, 3, 36, 44)
    expected = autoencoder.decode(latents), autoencoder.encode(pixels)
    assert use_kernels(autoencoder.vae, precision)
    results = autoencoder.decode(latents), autoencoder.encode(pixels)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.shape == theirs.shape and 0 < (ours - theirs).std() < error * theirs.std()
    assert torch.equal(autoencoder.decode(latents[1:]), results[0][1:])
    with_gradient = autoencoder.decode(latents.requires_grad_())
    assert with_gradient.requires_grad
    torch.testing.assert_close(with_gradient, expected[0], atol=1e-4, rtol=0)


def test_activations_beyond_float16s_range_survive():
    autoencoder = wide_vae("kl")
    autoencoder.vae.requires_grad_(False).decoder.conv_in.weight *= 1e6
    expected = autoencoder.decode(latents := torch.randn(1, 4, 8, 8) / 10)
    assert autoencoder.vae.decoder.conv_in(latents * 5).abs().max() > 1e5
    use_kernels(autoencoder.vae, "auto")
    assert (autoencoder.decode(latents) - expected).std() < 2e-3 * expected.std()


def test_threads_do_not_change_a_convolution_and_a_large_mean_keeps_its_variance():
    torch.manual_seed(0)
    x, weight = torch.randn(21, 13, 32), Filter.of(torch.randn(32, 32, 3, 3), torch.randn(32))
    outs = torch.empty(2, 42, 26, 32)
    for threads, out in zip((1, 2), outs, strict=True):
        ConvOps(threads).convolve(x, None, weight, out)
    assert torch.equal(*outs)
    _, variance = ConvOps(1).group_moments(x + 1e4, groups=1)
    assert variance[0].item() == pytest.approx(x.var(correction=0).item(), rel=1e-3)


def test_a_vae_with_other_layers_stays_in_torch():
    assert not use_kernels(d.AutoencoderKL(act_fn="relu"), "auto")
    assert not use_kernels(d.AutoencoderKL(block_out_channels=(48,), norm_num_groups=8), "auto")
