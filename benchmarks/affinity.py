"""Conversations over four workers, without and with prefix affinity:
`python -m benchmarks.affinity`."""

import random
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean, median

from benchmarks.running import temporary_cluster
from tests.processes import Server

WORKERS, CONVERSATIONS, TURNS = 4, 32, 5
SYSTEM, DOCUMENT, QUESTION, REPLY = 200, 1500, 100, 32  # tokens, which here are bytes
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}


def converse(gateway: Server, model: str, seed: int) -> list[tuple[bool, float]]:
    """For each later turn, whether the whole last prompt was cached, and the first token's time."""
    chance = random.Random(seed)

    def user(length: int) -> dict[str, str]:
        return {"role": "user", "content": "".join(chance.choices(string.ascii_letters, k=length))}

    messages = [{"role": "system", "content": "s" * SYSTEM}, user(DOCUMENT)]
    turns, last_prompt = [], 0
    time.sleep(chance.uniform(0, 10))
    for _ in range(TURNS):
        began, reply, first_token = time.perf_counter(), "", 0.0
        for chunk in gateway.openai.chat.completions.create(
            model=model,
            messages=messages,
            max_tokens=REPLY,
            logit_bias={str(token): 100 for token in range(64, 90)},  # the letters a to z
            stream=True,
            stream_options={"include_usage": True},
        ):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                first_token, reply = first_token or time.perf_counter() - began, reply + text
        cached = chunk.usage.prompt_tokens_details.cached_tokens
        turns.append((cached >= last_prompt, first_token))
        last_prompt = chunk.usage.prompt_tokens
        messages += [{"role": "assistant", "content": reply}, user(QUESTION)]
        time.sleep(chance.uniform(1, 3))
    return turns[1:]


def main() -> None:
    from tests.text.checkpoints import save_random

    with temporary_cluster() as cluster:
        model, url = str(cluster.folder / "model"), cluster.redis().url
        save_random(model, "llama", **SHAPE, max_position_embeddings=4096)
        for _ in range(WORKERS):
            cluster.worker(url, model, "--threads", 1, "--kv-cache-mb", 256)
        for run, module in enumerate(("benchmarks.affinity", "latentgate")):
            gateway = cluster.gateway(url, module=module)
            gateway.wait_for_workers(model, WORKERS)
            seeds = range(run * CONVERSATIONS, (run + 1) * CONVERSATIONS)
            with ThreadPoolExecutor(CONVERSATIONS) as pool:
                turns = [t for c in pool.map(partial(converse, gateway, model), seeds) for t in c]
            hits, times = zip(*turns, strict=True)
            print(
                f"{'with' if run else 'without'} affinity: {mean(hits):.0%} of {len(hits)} later "
                f"turns hit; median time to first token {median(times) * 1e3:.0f} ms"
            )


def gateway_without_affinity() -> None:
    from latentgate.cli import app
    from latentgate.gateway import submit

    submit.prefix_hashes = lambda job: []
    app()


if __name__ == "__main__":
    (gateway_without_affinity if "gateway" in sys.argv else main)()
