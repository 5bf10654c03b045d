"""What each text feature costs, through HTTP: `python -m benchmarks.text_features [PART]...`."""

import json
import os
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

from peft import LoraConfig, get_peft_model

from benchmarks.running import ask, in_turn, run_parts, serve, timed, worker_of
from latentgate.bench import FIRST_TOKEN, WORKLOADS, Target, Workload, prose
from latentgate_models.loader.hub import locate
from tests.processes import SMOL, Cluster
from tests.text.checkpoints import oracle

ROUNDS = 3
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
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
    bodies = [
        {"prompt": f"{seed}.", "seed": seed, "max_tokens": 128, "ignore_eos": True}
        for seed in range(16)
    ]
    for transport in "Redis", "local":
        server = serve(cluster) if transport == "Redis" else cluster.serve("--model", SMOL)
        for name in "stream", "whole", "background":
            start = time.perf_counter()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(partial(ask, server, "/v1/completions", name), bodies))
            print(f"{transport}, {name}: {16 * 128 / (time.perf_counter() - start):.0f} tokens/s")
        server.stop()


def sizes(cluster: Cluster) -> None:
    """Inputs far from the usual ones, and the worker's start and memory."""
    start = time.perf_counter()
    server = serve(cluster)
    print(f"warm start: {time.perf_counter() - start:.1f} s")
    target, words = Target(server.url), prose()
    worker = worker_of(server)
    print(f"worker, with its 1024 MB KV cache: {worker.memory_info().rss >> 20} MB")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(target.chat, "Tell a story.", 400)
        time.sleep(0.3)
        target.chat(" ".join(islice(words, 1900)), 1)
    print(f"longest pause while a long prompt arrives: {stream.result().longest_pause:.2f} s")
    for name, workload in {
        "3 words, 1 token": Workload(1, 20, 3, 1, unit=FIRST_TOKEN),
        "5,500 words": Workload(1, 1, 5500, 1, unit=FIRST_TOKEN),
        "one stream of 1,280 tokens": Workload(1, 1, 30, 1280),
        "batch x 10: 160 at once": Workload(160, 320, 100, 64),
    }.items():
        print(f"{name}: {target.measure(workload, words):.3f} {workload.unit}")
    rate = Target(server.url, extra={"n": 16}).measure(Workload(1, 2, 100, 64), words)
    print(f"n = 16: {rate:.0f} tokens/s")
    in_use = server.metric("latentgate_worker_kv_cache_usage")
    print(
        f"worker afterwards: {worker.memory_info().rss >> 20} MB, {in_use:.1%} of its cache in use"
    )


def record(fields: int) -> dict[str, object]:
    """A schema that no earlier request has had."""
    names = [f"f{secrets.token_hex(3)}" for _ in range(fields)]
    return {"type": "object", "properties": dict.fromkeys(names, NOTE), "required": names}


def inputs(cluster: Cluster) -> None:
    """What comes before the model: checking, grammars, the template and the tokenizer."""
    server, words = serve(cluster), prose()

    def schema(fields: int) -> None:
        shape = {"type": "json_schema", "json_schema": {"schema": record(fields)}}
        Target(server.url, SMOL, extra={"response_format": shape}).chat("Go.", 32)

    def tools(count: int) -> None:
        listed = [{"function": {"name": f"t{i}", "parameters": record(1)}} for i in range(count)]
        body = {"messages": [{"role": "user", "content": "Go."}], "tools": listed}
        body |= {"tool_choice": "required", "max_tokens": 1, "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()  # the headers come once the job is prepared

    def chat(turns: int) -> None:
        roles = islice(cycle(["user", "assistant"]), turns)
        messages = [{"role": role, "content": " ".join(islice(words, 8))} for role in roles]
        server.http.post("/tokenize", json={"messages": messages}).raise_for_status()

    for case, meaning, counts in (
        (schema, "32 tokens under a schema of {} fields", (1, 10, 100, 1000)),
        (chat, "/tokenize of {} messages", (10, 100, 1000, 10_000)),
        (tools, "preparing {} tools", (1, 10, 100)),
    ):
        for count in counts:
            [seconds] = in_turn({"": partial(case, count)}).values()
            print(f"{meaning.format(count)}: {seconds * 1e3:.0f} ms")
    filling = {"prompt": "Go.", "n": 128, "max_tokens": 200, "ignore_eos": True}
    ask(server, "/v1/completions", "whole", filling | {"max_tokens": 1})
    server.http.post("/v1/completions", json=filling | {"background": True})
    time.sleep(1)
    print(f"/tokenize on a full worker: {median(timed(chat, 1)[1] for _ in range(5)):.2f} s")


def draft(cluster: Cluster) -> None:
    options = "--context-length", 1024, "--kv-cache-mb", 512
    servers = {
        "default": serve(cluster, *options, model=LARGE),
        "--draft-model": serve(cluster, *options, "--draft-model", SMOL, model=LARGE),
    }
    questions = "Why is the sky blue?", "Write quicksort in Python.", "Tell me a story."
    for temperature, (name, server) in product((0, 0.7), servers.items()):
        target = Target(server.url, extra={"temperature": temperature, "seed": 1})
        seconds = sum(timed(target.chat, question, 48)[1] for question in questions)
        print(f"temperature {temperature}, {name}: {3 * 48 / seconds:.1f} tokens/s")


def paged(cluster: Cluster) -> None:
    """A Llama in transformers' network, sent there by a dynamic RoPE that no length reaches."""
    source, folder = locate(LARGE), cluster.folder / "model"
    shutil.copytree(source, folder, copy_function=os.symlink, ignore=lambda *_: ["config.json"])
    config = json.loads((source / "config.json").read_bytes())
    config["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    models = {"native": LARGE, "paged": folder}
    targets = {path: Target(serve(cluster, model=model).url) for path, model in models.items()}
    for target in targets.values():
        target.chat("Warm up.", 8)
    texts = {path: prose() for path in targets}
    for name, path in product(["single", "batch", "prefix", "long"], targets):
        figure = targets[path].measure(WORKLOADS[name], texts[path])
        print(f"{name}, {path}: {figure:.2f} {WORKLOADS[name].unit}", flush=True)


def diffusion(cluster: Cluster) -> None:
    """At 4 steps for each block of 32."""
    server, words = serve(cluster, model="FacebookAI/roberta-base"), prose()
    for name, (lengths, tokens) in {
        "30 words, 32 tokens": ([30], 32),
        "300 words": ([300], 32),
        "320 tokens": ([30], 320),
        "8 prompts": ([30] * 8, 32),
        "80 prompts": ([30] * 80, 32),
        "one of 300 words among 7 of 30": ([300] + [30] * 7, 32),
    }.items():
        body = {"max_tokens": tokens, "ignore_eos": True, "num_inference_steps": 4}
        body["prompt"] = [" ".join(islice(words, length)) for length in lengths]
        _, seconds = timed(ask, server, "/v1/completions", "whole", body)
        print(f"{name}: {len(lengths) * tokens / seconds:.0f} tokens/s")


if __name__ == "__main__":
    run_parts(features, interfaces, sizes, inputs, draft, paged, diffusion)
