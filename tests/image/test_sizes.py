from hypothesis import given
from hypothesis import strategies as st

from latentgate_models.contract.image_limits import MAX_PIXELS
from latentgate_models.image.io.sizes import Sizes

sides = st.integers(0, 5000) | st.integers(0, 999_999)


@given(sides, sides, st.sampled_from([8, 16, 24]), st.sampled_from([96, 3072, 4096, 6144]))
def test_every_size_that_a_refusal_offers_is_accepted(width, height, multiple, longest):
    sizes = Sizes((multiple, multiple), multiple, longest)
    offered = sizes.nearest((width, height))
    assert offered
    for size in offered:
        assert sizes.check(size) == size
        assert all(0 < side <= longest and side % multiple == 0 for side in size)
        assert size[0] * size[1] <= MAX_PIXELS
