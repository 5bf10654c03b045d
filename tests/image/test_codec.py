import pytest
import torch

from latentgate_models.image import codec as codecs
from latentgate_models.image import tiling


@pytest.mark.parametrize("name", ["sd3", "klein"])
@torch.inference_mode()
def test_a_large_image_is_decoded_in_bounded_pieces(family, monkeypatch, name):
    codec = family(name).engine.family.codec
    torch.manual_seed(0)
    latents = torch.randn(2, *codec.shape((300, 100)))
    whole, heights = codec.decode(latents), []
    monkeypatch.setattr(codecs, "WHOLE_PIXELS", 100 * 100)
    monkeypatch.setattr(tiling, "TILE", 8 * 300 * 15)
    last = codec.vae.decoder.conv_out
    with last.register_forward_hook(lambda _, inputs, output: heights.append(output.shape[2])):
        tiled = codec.decode(latents)
    assert max(heights) < 20
    assert (tiled - whole).std() < 0.02 * whole.std()
    assert codec.preview(latents).shape == (2, 3, 50, 150)
    monkeypatch.undo()
    assert torch.equal(codec.decode(latents), whole)


@pytest.mark.parametrize("name", ["sd3", "klein"])
@torch.inference_mode()
def test_a_large_upload_is_encoded_in_bounded_pieces(family, monkeypatch, name):
    codec = family(name).engine.family.codec
    torch.manual_seed(0)
    pixels = torch.randn(2, 3, 100, 300)
    whole, heights = codec.encode(pixels), []
    monkeypatch.setattr(codecs, "WHOLE_PIXELS", 100 * 100)
    monkeypatch.setattr(tiling, "TILE", 8 * 300 * 15)
    first = codec.vae.encoder.conv_in
    with first.register_forward_hook(lambda _, inputs, output: heights.append(output.shape[2])):
        tiled = codec.encode(pixels)
    assert max(heights) < 20
    assert (tiled - whole).abs().max() < 0.05 * whole.std()


def test_grey_models_give_and_take_rgb():
    codec, grey = codecs.Codec(1, scale=0.5, shift=0.5), torch.linspace(-1, 1, 4).expand(1, 3, 4, 4)
    assert codec.encode(grey).shape == (1, 1, 4, 4)
    torch.testing.assert_close(codec.decode(codec.encode(grey)), grey)
