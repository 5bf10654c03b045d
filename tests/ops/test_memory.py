import pytest

from latentgate_models.ops.cpu.backend import CpuOps


def test_a_cache_larger_than_memory_is_refused_before_it_is_touched():
    with pytest.raises(MemoryError):
        CpuOps().kv_cache(1000, 10**7, 8, 128)
