"""How the cache's memory is divided among blocks, window blocks and state slots."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.contract import LoadError
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.core.cache_spec import AttentionSpec, OpaqueSpec, StateSpec
from latentgate_models.text.core.sliding_window import most_window_blocks
from latentgate_models.text.limits import Limits
from latentgate_models.text.models.kv_cache import KvCache

ops = ReferenceOps("meta")
FULL, SLIDING, STATE = AttentionSpec(1, 256), AttentionSpec(1, 256, 512), StateSpec((256, 1024))
MB = 1 << 20


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([FULL, SLIDING, STATE, OpaqueSpec()]), min_size=1, max_size=6),
    st.integers(1, 60),
    st.sampled_from([None, 100, 700, 4000]),
    st.sampled_from([1, 3, 64]),
)
def test_the_cache_is_within_its_memory_and_holds_one_whole_context(specs, mb, asked, sequences):
    limits = Limits(mb * MB, asked, sequences)
    try:
        size, context = limits.cache(ops, 32768, specs)
    except LoadError as error:
        tokens = asked or 16
        kept = specs.count(FULL) * tokens + specs.count(SLIDING) * min(tokens, 784)
        assert (kept + 16 * len(specs)) * 2048 + specs.count(STATE) * MB > mb * MB
        assert "--kv-cache-mb" in str(error)
        return
    assert KvCache(ops, specs, size).nbytes <= mb * MB
    assert size.blocks * ops.block_size >= context == (asked or context)
    assert not 0 < size.window_blocks < most_window_blocks(512, limits.step_tokens, ops.block_size)
    assert bool(size.states) == (STATE in specs or OpaqueSpec() in specs)


def test_layers_with_a_window_leave_their_memory_to_the_context():
    limits, gemma = Limits(120 * MB), [SLIDING] * 5 + [FULL]
    assert limits.cache(ops, 131072, [FULL] * 6)[1] == 10240
    assert limits.cache(ops, 131072, gemma)[1] == 35840
    assert limits.cache(ops, 131072, [SLIDING] * 6)[1] == 131072


def test_states_take_half_of_the_memory_and_one_must_fit():
    size, context = Limits(40 * MB).cache(ops, 131072, [STATE, FULL])
    assert (size.states, context) == (20, 10240)
    with pytest.raises(LoadError, match=r"state takes 3\.0 MB: raise --kv-cache-mb"):
        Limits(2 * MB).cache(ops, 131072, [STATE] * 3)
