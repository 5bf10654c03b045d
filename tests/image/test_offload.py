"""A GPU's spare memory is given, and the CPU stands in for the GPU."""

import pytest

from latentgate_models.image import offload
from latentgate_models.image.load import load_image_engine
from tests.image.drawing import distance, draw


def in_host_memory(module):
    return all(weight.is_meta for weight in module.parameters())


@pytest.mark.parametrize("name", ["flux-dev", pytest.param("klein", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("spare", "encoders", "blocks"),
    [
        (offload.WORKING_BYTES + (1 << 30), False, [False, False]),
        (offload.WORKING_BYTES, True, [False, False]),
        (offload.LEAST_BYTES - 1, True, [True, False]),
    ],
    ids=["enough", "short", "shorter"],
)
def test_no_more_leaves_the_gpu_than_must_and_the_picture_stays(
    family, monkeypatch, name, spare, encoders, blocks
):
    folder, _, plain = family(name)
    monkeypatch.setattr(offload, "_spare", lambda components, share: spare)
    engine = load_image_engine(folder)
    fields, network = {"size": (16, 16), "num_inference_steps": 2}, engine.family.network
    assert distance(draw(engine, **fields), draw(plain, **fields)) <= 1
    assert {in_host_memory(each.network) for each in engine.family.text_encoders} == {encoders}
    every = *network.transformer_blocks, *network.single_transformer_blocks
    assert list(map(in_host_memory, every)) == blocks
