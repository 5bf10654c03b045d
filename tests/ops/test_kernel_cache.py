import os
import subprocess
import sys

import pytest

KERNEL = """from own.constants import TERM
def fill(task, thread, out):
    out[0] = TERM + {}
"""
RUN = """
import numpy as np
from latentgate_models.ops.cpu.runtime.compiler import compiled, encode
from own.kernels import fill
out = np.zeros(1, np.int32)
kind, words = encode(out)
args, entry = np.array(words), compiled(fill, (kind,))
entry.ctypes(0, 0, args.ctypes.data)
print(out[0], entry.cache_hits)
"""


@pytest.fixture
def result_and_cache_hits(tmp_path):
    (tmp_path / "own").mkdir()

    def run(term, own, **env):
        (tmp_path / "own/constants.py").write_text(f"TERM = {term}")
        (tmp_path / "own/kernels.py").write_text(KERNEL.format(own))
        command = [sys.executable, "-B", "-c", RUN]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | env
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    return run


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(result_and_cache_hits, tmp_path):
    result_and_cache_hits(10, 1)
    [index], [code] = (tmp_path.rglob(f"*.{suffix}") for suffix in ("nbi", "nbc"))
    index.write_bytes(index.read_bytes()[:40])
    assert result_and_cache_hits(10, 1) == ["11", "0"]
    code.write_bytes(code.read_bytes().replace(b"\x0b\0\0\0", b"\x0c\0\0\0"))  # 11 becomes 12
    assert result_and_cache_hits(10, 1) == ["11", "0"]
    assert result_and_cache_hits(10, 1) == ["11", "1"]


def test_an_unwritable_cache_is_bypassed(result_and_cache_hits):
    nowhere = {  # Numba falls back to other folders, unless it is told not to
        "NUMBA_CACHE_DIR": f"{os.devnull}/cache",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert result_and_cache_hits(10, 1, **nowhere) == ["11", "0"]


def test_a_change_to_a_kernel_or_to_what_it_imports_is_compiled_anew(result_and_cache_hits):
    assert result_and_cache_hits(10, 1) == ["11", "0"]
    assert result_and_cache_hits(10, 2) == ["12", "0"]
    assert result_and_cache_hits(20, 2) == ["22", "0"]
    assert result_and_cache_hits(10, 1) == ["11", "1"]
