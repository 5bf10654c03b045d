"""A worker's warm start and peak memory on a GGUF file.

python -m benchmarks.gguf_worker FILE.gguf
"""

import sys
from pathlib import Path

from benchmarks.running import peak_mb, temporary_cluster, timed, worker_of

CACHE_MB = 256
PROMPT = "The quick brown fox jumps over the lazy dog. " * 50


def measure(file: Path) -> str:
    with temporary_cluster() as cluster:
        server, seconds = timed(cluster.serve, "--model", file, "--kv-cache-mb", CACHE_MB)
        server.openai.completions.create(model=str(file), prompt=PROMPT, max_tokens=8, n=8)
        peak, size = peak_mb(worker_of(server).pid) - CACHE_MB, file.stat().st_size >> 20
    return (
        f"ready in {seconds:.1f} s; peak {peak} MiB beside the KV cache: the file + {peak - size}"
    )


if __name__ == "__main__":
    for start in "first", "warm":  # the first may compile kernels
        print(start, measure(Path(sys.argv[1])), flush=True)
