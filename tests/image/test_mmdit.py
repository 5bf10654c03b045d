"""SD3's transformer on the CPU kernels, against diffusers' module."""

import diffusers as d
import pytest
import torch

from latentgate_models.image.families.mmdit import Mmdit


def network(head_dim, dtype=torch.float32, **options):
    torch.manual_seed(0)
    made = d.SD3Transformer2DModel(
        in_channels=3,
        out_channels=3,
        num_layers=2,
        pos_embed_max_size=12,
        joint_attention_dim=20,
        pooled_projection_dim=10,
        num_attention_heads=3,
        attention_head_dim=head_dim,
        caption_projection_dim=3 * head_dim,
        **options,
    ).requires_grad_(False)
    for weight in made.parameters():  # norms start at one, which would hide a mix-up
        weight.copy_((weight + 0.05 * torch.randn_like(weight)).to(dtype))
    return made


def inputs(images, height, width, words):
    shapes = (3, height, width), (words, 20), (10,)
    return *(torch.randn(images, *shape) for shape in shapes), 1000 * torch.rand(images)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "options"),
    [
        (4, torch.float32, {"patch_size": 1}),
        (44, torch.float16, {}),
        (64, torch.bfloat16, {"qk_norm": "rms_norm", "dual_attention_layers": (0, 1)}),
    ],
)
def test_matches_diffusers_as_shapes_grow_and_recur(head_dim, dtype, options):
    theirs = network(head_dim, dtype, **options)
    ours = Mmdit(theirs, threads=2, precision="none")
    for shape in [(1, 2, 2, 1), (3, 6, 10, 7), (1, 2, 2, 1), (5, 12, 12, 70), (3, 6, 10, 7)] * 2:
        given = inputs(*shape)
        torch.testing.assert_close(ours(*given)[0], theirs(*given).sample, atol=2e-4, rtol=1e-4)


def test_a_nan_stays_in_its_row_and_its_pass():
    ours, given = Mmdit(network(8), threads=2), inputs(3, 6, 6, 5)
    (clean,) = ours(*given)
    spoiled = given[0].clone()
    spoiled[1, 0, 0, 0] = torch.nan
    (mixed,) = ours(spoiled, *given[1:])
    assert mixed[1].isnan().all()
    assert torch.equal(mixed[[0, 2]], clean[[0, 2]])
    torch.testing.assert_close(ours(*(each[1:2] for each in given))[0], clean[1:2])
