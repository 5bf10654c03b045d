import pytest
import torch

from latentgate_models.image.vae import encode_decode, tiling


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
