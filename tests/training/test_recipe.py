import gzip
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from latentgate_models.image.load import load_image_engine
from latentgate_models.training import dit, loop
from latentgate_models.training.captions import LENGTH, UNSAID, build_tokenizer, describe
from latentgate_models.training.data import COLOURS, GARMENTS, HELD_OUT, Fashion
from latentgate_models.training.recipe import Steps, train_demo
from tests.image.drawing import draw


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Forty random images in the data set's file format."""
    folder = tmp_path_factory.mktemp("data")
    images = bytes(16) + random.Random(0).randbytes(40 * 28 * 28)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    labels = bytes(8) + bytes(range(10)) * 4
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return folder


def test_only_the_held_out_pairs_are_never_shown(data):
    torch.manual_seed(0)
    batch = Fashion(data).sample(2000)
    pairs = zip(batch.colours.tolist(), batch.garments.tolist(), strict=True)
    shown = {(list(COLOURS)[colour], GARMENTS[garment]) for colour, garment in pairs}
    assert {(c, g) for c in COLOURS for g in GARMENTS} - shown == set(HELD_OUT)


def test_captions_fit_and_name_what_they_claim_to():
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = build_tokenizer()
    captions = describe(tokenizer, torch.randint(7, (2000,)), torch.randint(10, (2000,)), 0.12)
    assert captions.ids.shape == (2000, LENGTH)
    texts = tokenizer.batch_decode(captions.ids, skip_special_tokens=True)
    for text, colour in zip(texts, captions.colours.tolist(), strict=True):
        expected = set() if colour == UNSAID else {list(COLOURS)[colour]}
        assert set(text.split()) & set(COLOURS) == expected
    assert (captions.ids[:, 0] == tokenizer.eos_token_id).float().mean().item() == pytest.approx(
        0.12, abs=0.02
    )


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_EVERY", 4)

    def train(name, stop=None):
        torch.manual_seed(0)
        model, taken = nn.Linear(3, 1), []

        def losses(step):
            if step == stop:
                raise InterruptedError
            taken.append(step)
            return {"error": (model(torch.randn(8, 3)) - random.random()).square().mean()}

        loop.fit(model, losses, steps=10, rate=1.0, file=tmp_path / name)
        return model.weight, taken

    with pytest.raises(InterruptedError):
        train("broken.pt", stop=6)
    weight, taken = train("broken.pt")
    assert taken == [4, 5, 6, 7, 8, 9]
    assert torch.equal(weight, train("unbroken.pt")[0])


@pytest.mark.parametrize("bf16", [False, True])
def test_the_recipe_writes_a_checkpoint_that_is_served(data, tmp_path, monkeypatch, bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bf16})
    monkeypatch.setattr(dit, "BATCH", 2)
    monkeypatch.setattr(dit, "PADDED_BATCH", 1)
    train_demo(tmp_path / "out", tmp_path / "work", data, Steps(clip=2, vae=3, dit=2))
    weights = load_file(tmp_path / "out/transformer/diffusion_pytorch_model.safetensors")
    assert weights["proj_out.weight"].abs().max() > 0, "it starts at zero"
    picture = draw(
        load_image_engine(tmp_path / "out"), num_inference_steps=2, clip_guidance_scale=1
    )
    assert picture.shape == (32, 32, 3)
