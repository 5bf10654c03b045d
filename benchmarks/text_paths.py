"""Other text models, beside transformers: `python -m benchmarks.text_paths [PART]...`."""

import sys
import time
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.running import temporary_cluster
from latentgate.bench import WORKLOADS, prose
from tests.processes import Server

BATCH = WORKLOADS["batch"]


def passages(count: int, length: int) -> list[str]:
    words = prose()
    return [" ".join(islice(words, length)) for _ in range(count)]


def rate(server: Server, prompts: list[str], tokens: int, **more: object) -> float:
    """BATCH.at_once prompts go in each request, as they go into each call of `generate`."""
    start, total = time.perf_counter(), 0
    for at in range(0, len(prompts), BATCH.at_once):
        body = {
            "prompt": prompts[at : at + BATCH.at_once],
            "max_tokens": tokens,
            "ignore_eos": True,
        }
        reply = server.http.post("/v1/completions", json=body | {"temperature": 0.7} | more)
        total += reply.raise_for_status().json()["usage"]["completion_tokens"]
    return total / (time.perf_counter() - start)


def transformers_rate(name: str, prompts: list[str], dtype: torch.dtype) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "eos_token_id": None}
    model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2, **options)
    start = time.perf_counter()
    for at in range(0, len(prompts), BATCH.at_once):
        inputs = tokenizer(prompts[at : at + BATCH.at_once], padding=True, return_tensors="pt")
        model.generate(**inputs, max_new_tokens=BATCH.tokens, **options)
    return len(prompts) * BATCH.tokens / (time.perf_counter() - start)


def compare(name: str) -> None:
    prompts = passages(BATCH.requests, BATCH.words)
    with temporary_cluster() as cluster:
        server = cluster.serve("--model", name, "--redis-url", cluster.redis().url)
        print(f"{name}: {rate(server, prompts, BATCH.tokens):.0f} tokens/s")
    # Without bf16 instructions, torch's bf16 is a hundred times slower than its fp32.
    for dtype in [torch.float32, torch.bfloat16][: 1 + torch.cpu._is_avx512_bf16_supported()]:
        print(f"  transformers, {dtype}: {transformers_rate(name, prompts, dtype):.0f} tokens/s")


def experts() -> None:
    compare("ibm-granite/granite-3.1-1b-a400m-instruct")


def gpt2() -> None:
    compare("openai-community/gpt2")


def diffusion() -> None:
    with temporary_cluster() as cluster:
        server = cluster.serve("--model", "FacebookAI/roberta-base")
        for steps in 1, 4, 8, 32:
            one, many = (
                rate(server, passages(n, 30), 32, num_inference_steps=steps) for n in (1, 8)
            )
            print(f"RoBERTa, {steps} steps: {one:.0f} tokens/s alone, {many:.0f} for 8 at once")


if __name__ == "__main__":
    for part in experts, gpt2, diffusion:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
