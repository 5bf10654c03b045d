"""Embeddings through HTTP, beside sentence-transformers: `python -m benchmarks.pooling [MODEL]`."""

import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.running import in_turn, serve, temporary_cluster
from latentgate.bench import prose
from latentgate_models.loader.hub import locate

TEXTS = 2000


def main(model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    words, lengths = prose(), random.Random(0).choices([5, 12, 30, 60, 120], k=TEXTS)
    texts = [" ".join(islice(words, length)) for length in lengths]
    with temporary_cluster() as cluster:
        server = serve(cluster, model=model)

        def ours(size: int) -> np.ndarray:
            create = partial(
                server.openai.embeddings.create, model=model, extra_body={"truncate": True}
            )
            parts = [texts[i : i + size] for i in range(0, TEXTS, size)]
            with ThreadPoolExecutor(8) as pool:
                replies = pool.map(lambda part: create(input=part), parts)
                return np.array([each.embedding for reply in replies for each in reply.data])

        runs: dict[str, Callable[[], np.ndarray]] = {
            f"latentgate, {size} in a request": partial(ours, size) for size in (TEXTS, 32)
        }
        for dtype in torch.bfloat16, torch.float32:
            peer = SentenceTransformer(str(locate(model)), model_kwargs={"dtype": dtype})
            runs[f"sentence-transformers, {dtype}"] = partial(peer.encode, texts)
        results: dict[str, np.ndarray] = {}
        seconds = in_turn({n: lambda n=n: results.update({n: runs[n]()}) for n in runs})
    exact = results[list(runs)[-1]]
    for name in runs:
        error = np.abs(results[name] - exact).max()
        print(f"{name}: {TEXTS / seconds[name]:.0f} texts/s, off by at most {error:.0e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
