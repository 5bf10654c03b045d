import os
import subprocess
import sys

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


def test_a_change_to_a_kernel_or_to_what_it_imports_is_compiled_anew(tmp_path):
    (tmp_path / "own").mkdir()
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def result_and_cache_hits(term, own):
        (tmp_path / "own/constants.py").write_text(f"TERM = {term}")
        (tmp_path / "own/kernels.py").write_text(KERNEL.format(own))
        command = [sys.executable, "-B", "-c", RUN]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    assert result_and_cache_hits(10, 1) == ["11", "0"]
    assert result_and_cache_hits(10, 2) == ["12", "0"]
    assert result_and_cache_hits(20, 2) == ["22", "0"]
    assert result_and_cache_hits(10, 1) == ["11", "1"]
