"""What each text feature costs, through HTTP and Redis: `python -m benchmarks.text_features`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
from peft import LoraConfig, get_peft_model

from benchmarks.running import temporary_cluster
from latentgate.bench import WORKLOADS, Target, Workload, prose
from tests.processes import SMOL, Cluster, Server
from tests.text.checkpoints import oracle

ROUNDS = 3
BATCH = WORKLOADS["batch"]
NOTE = {"type": "object", "properties": {"topic": {"type": "string"}, "words": {"type": "integer"}}}
NOTE["required"] = list(NOTE["properties"])
NOTES = {"type": "array", "items": NOTE, "minItems": 20}  # it outlasts the workload's 64 tokens
TOOL = {"name": "file", "parameters": {"properties": {"notes": NOTES}, "required": ["notes"]}}
FEATURES = {
    "plain": {},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": NOTES}}},
    "logprobs": {"logprobs": True, "top_logprobs": 5},
    "penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    "top_p and top_k": {"top_p": 0.9, "top_k": 40},
    "tools": {"tools": [{"function": TOOL}], "tool_choice": "required"},
    "adapters": {},
}


class Rotating(Target):
    """Sends requests to the base model and two adapters in turn."""

    sent = 0

    def chat(self, prompt: str, tokens: int) -> object:
        self.sent += 1
        return Target(self.url, (SMOL, "a", "b")[self.sent % 3]).chat(prompt, tokens)


def save_adapters(folder: Path) -> list[str]:
    for name, modules in ("a", ["q_proj", "v_proj"]), ("b", "all-linear"):
        get_peft_model(oracle(SMOL), LoraConfig(r=16, target_modules=modules)).save_pretrained(
            folder / name
        )
    return [word for name in "ab" for word in ("--lora", f"{name}={folder / name}")]


def features(cluster: Cluster) -> None:
    url = serve(cluster, *save_adapters(cluster.folder)).url
    rates: dict[str, list[float]] = {name: [] for name in FEATURES}
    for _ in range(ROUNDS):  # in turn, so that a slow minute is shared
        for name, extra in FEATURES.items():
            kind = Rotating if name == "adapters" else Target
            rates[name].append(kind(url, SMOL, extra=extra).measure(BATCH, prose()))
    for name, own in rates.items():
        print(
            f"batch, {name}: {median(own):.0f} tokens/s, {median(own) / median(rates['plain']):.0%}"
        )


def interfaces(cluster: Cluster) -> None:
    """16 requests at once, by every way in."""
    for transport in "Redis", "local":
        server = serve(cluster) if transport == "Redis" else cluster.serve("--model", SMOL)
        for name in "stream", "whole", "background":
            start = time.perf_counter()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(ask, [server] * 16, [name] * 16, range(16)))
            print(f"{transport}, {name}: {16 * 128 / (time.perf_counter() - start):.0f} tokens/s")
        server.stop()


def ask(server: Server, interface: str, seed: int) -> None:
    body = {
        "prompt": f"{seed}.",
        "seed": seed,
        "max_tokens": 128,
        "ignore_eos": True,
        interface: True,
    }
    response = server.http.post("/v1/completions", json=body).raise_for_status()
    if interface == "background":
        server.http.get(f"{response.headers['location']}/events").raise_for_status()


def sizes(cluster: Cluster) -> None:
    """Inputs far from the usual ones, and the worker's start and memory."""
    start = time.perf_counter()
    server = serve(cluster)
    print(f"warm start: {time.perf_counter() - start:.1f} s")
    target, words = Target(server.url), prose()
    worker = max(psutil.Process(server.popen.pid).children(), key=lambda p: p.memory_info().rss)
    print(f"worker, with its 1024 MB KV cache: {worker.memory_info().rss >> 20} MB")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(target.chat, "Tell a story.", 400)
        time.sleep(0.3)
        target.chat(" ".join(islice(words, 1900)), 1)
    print(f"longest pause while a long prompt arrives: {stream.result().longest_pause:.2f} s")
    for name, workload in {
        "3 words, 1 token": Workload(1, 20, 3, 1, unit=WORKLOADS["long"].unit),
        "5,500 words": Workload(1, 1, 5500, 1, unit=WORKLOADS["long"].unit),
        "one stream of 1,280 tokens": Workload(1, 1, 30, 1280),
        "batch x 10: 160 at once": Workload(160, 320, 100, 64),
    }.items():
        print(f"{name}: {target.measure(workload, words):.3f} {workload.unit}")
    rate = Target(server.url, extra={"n": 16}).measure(Workload(1, 2, 100, 64), words)
    print(f"n = 16: {rate:.0f} tokens/s")
    in_use = server.metric("latentgate_worker_kv_cache_usage")
    print(
        f"worker afterwards: {worker.memory_info().rss >> 20} MB, {in_use:.1%} of its pages in use"
    )


def serve(cluster: Cluster, *arguments: str) -> Server:
    return cluster.serve("--model", SMOL, "--redis-url", cluster.redis().url, *arguments)


if __name__ == "__main__":
    for part in features, interfaces, sizes:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with temporary_cluster() as started:
                part(started)
