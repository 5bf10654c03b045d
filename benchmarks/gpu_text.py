"""The text parts of `benchmarks.gpu`. Tokens are sampled at temperature 1, with no speculation."""

import gc
import math
import shutil
import time
from importlib.metadata import distribution
from itertools import cycle, islice, product
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from msgspec import structs
from safetensors.torch import save_file
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from benchmarks import hybrid_checkpoint
from benchmarks.gpu import Bench
from latentgate_models.contract.text import Sampling
from latentgate_models.loader.lazy import LazyTensor
from latentgate_models.ops.formats import dequantize
from latentgate_models.ops.rounding import round_weight
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.gpu.oracle import logprobs
from tests.text.checkpoints import (
    SMALL,
    deltas,
    job,
    random_tokens,
    run,
    save_byte_tokenizer,
    tokens_of,
)

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
CONFIGS = {
    "1b": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5-9b": hybrid_checkpoint.LAYERS
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
}
TINY = SMALL | {"vocab_size": 1000, "num_hidden_layers": 8, "moe_intermediate_size": 8}
# Of a weight, with its share of the scales. Parts that end in one of these are rounded at load.
ROUNDED_BITS = {"fp8": 8, "int4": 4.5}
DISTINCT_LAYERS = 4
SAMPLING = Sampling(temperature=1.0)
GREEDY = Sampling(temperature=0.0), Sampling(temperature=1.0, top_k=1)  # the first is invariant
TRIED: list[dict[str, Any]] = [{"use_cuda_graph": False}, {}]  # of transformers' settings


class Load(NamedTuple):
    requests: int
    input_len: int
    output_len: int

    def prompts(self, number: int) -> list[list[int]]:
        return [
            random_tokens(self.input_len, number * self.requests + i) for i in range(self.requests)
        ]


def load_of(bench: Bench) -> Load:
    return Load(4, 24, 8) if bench.tiny else Load(256, 512, 256)


def config_of(bench: Bench, name: str, **changes: Any) -> Any:
    return transformers.AutoConfig.for_model(
        **CONFIGS[name] | (TINY if bench.tiny else {}) | changes
    )


def build(bench: Bench, name: str, **changes: Any) -> Any:
    config = config_of(bench, name, **changes)
    with torch.device(bench.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype).eval()


def build_repeating(bench: Bench, name: str) -> Any:
    """In host memory. Its layers repeat the first few, of which the engine makes its own copies."""
    model = build(bench, name, num_hidden_layers=DISTINCT_LAYERS).cpu()
    vars(model.config).update(vars(config_of(bench, name, use_cache=False, dtype=bench.dtype)))
    model.config._attn_implementation = "sdpa"
    layers = islice(cycle(model.model.layers), model.config.num_hidden_layers)
    model.model.layers = torch.nn.ModuleList(layers)
    return model


def release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def greedy_runs(engine: Any, load: Load) -> list[tuple[list[int], Any]]:
    """Prompts with their events: alone and together, on each kind of kernel."""
    runs = []
    for number, (sampling, options) in enumerate(product(GREEDY, [{"logprobs": 0}, {}])):
        prompts = [random_tokens(n, 10**6 + n + number) for n in (3, 20, load.input_len + 50)]
        jobs = [job(str(i), each, 16, sampling, **options) for i, each in enumerate(prompts)]
        runs += zip(prompts, run(engine, jobs[0]) + run(engine, *jobs[1:]), strict=True)
    return runs


def check(runs: list[tuple[list[int], Any]], model: Any, tolerance: float) -> None:
    """Against transformers. An error in the logic moves a logprob by four times their spread."""
    errors = []
    for prompt, log in runs:
        theirs = logprobs(model, prompt, tokens_of(log))  # [16, vocabulary]
        ours = chosen = theirs[range(16), tokens_of(log)]
        if deltas(log)[0].logprob:
            ours = torch.tensor([delta.logprob.value for delta in deltas(log)])
        error = max((theirs.amax(1) - chosen).mean(), (ours - chosen).abs().mean())
        errors.append(error / theirs.std())
    print(message := f"logprobs are off transformers' by {max(errors):.3f} of their spread")
    assert all(error < tolerance for error in errors), message


def start(bench: Bench, name: str, model: Any, precision: Any) -> Any:
    """The loader is handed the tensors, since writing them to a file would take minutes."""
    if bench.tiny:
        from latentgate_models.ops.cpu.backend import CpuOps as Ops
    else:
        from latentgate_models.ops.cuda.self_check import CheckedCudaOps as Ops
    began = time.perf_counter()
    # TensorRT-LLM's published FP8 figures have the KV cache in FP8 too.
    cache = {"fp8_cache": True} if precision == "fp8" and not bench.tiny else {}
    ops = Ops(quantize=precision, **cache)
    usual, context = Limits.usual(ops), 16 * load_of(bench).input_len + 64
    sequences = 2 * usual.max_sequences if precision == "fp8" else usual.max_sequences
    limits = Limits(None, context, sequences, usual.step_tokens)
    model.config.save_pretrained(bench.folder)
    save_byte_tokenizer(bench.folder)
    save_file({}, bench.folder / "model.safetensors")

    def read(*_: Any) -> dict[str, LazyTensor]:
        tensors = model.state_dict().items()
        return {key: LazyTensor(t.shape, t.detach, t.dtype, quantized=False) for key, t in tensors}

    with patch("latentgate_models.loader.checkpoint.read_safetensors", read):
        engine = load_text_engine(bench.folder, ops, limits, speculate=False)
    bench.note(f"{name} start, s", time.perf_counter() - began)
    return engine


def weights_read(model: Any) -> tuple[float, int]:
    """For one token: of the layers, and of the head."""
    config = model.config
    share = config.num_experts_per_tok / config.num_experts if "moe" in config.model_type else 1
    layers = model.model.layers.named_parameters(remove_duplicate=False)
    body = sum(each.numel() * (share if "experts" in name else 1) for name, each in layers)
    return body, model.lm_head.weight.numel()


def generate(engine: Any, work: Load, number: int, seeded: bool = False) -> list[list[int]]:
    jobs = [
        structs.replace(job(str(i), prompt, work.output_len, SAMPLING, seed=i), seeded=seeded)
        for i, prompt in enumerate(work.prompts(number))
    ]
    logs = run(engine, *jobs)
    assert all(log[-1].output_tokens == work.output_len for log in logs)
    return list(map(tokens_of, logs))


def precision_of(name: str) -> Any:
    return next((each for each in ROUNDED_BITS if name.endswith(each)), "auto")


def engine(bench: Bench, name: str) -> None:
    precision = precision_of(name)
    model = build_repeating(bench, name.removesuffix(f"-{precision}"))
    runs = measure(bench, name, start(bench, name, model, precision), weights_read(model))
    release_memory()  # the engine has filled it
    model.to(bench.device)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.copy_(dequantize(round_weight(weight.data, precision)))
    # Simulated on narrower models of this depth, rounding activations to FP8 alone gave up to 0.8.
    check(runs, model, 1.5 if precision == "fp8" else 0.2)


def measure(bench: Bench, name: str, ours: Any, weights: tuple[float, int]) -> Any:
    """Returns what `check` takes."""
    precision = precision_of(name)
    runs = greedy_runs(ours, load := load_of(bench))
    gc.freeze()  # as a worker does

    def rate(work: Load, seeded: bool = False, rounds: int = 3) -> float:
        ours.scheduler.cache.reset_prefix_cache()
        seconds = bench.seconds(lambda number: generate(ours, work, number, seeded), rounds)
        return work.requests * work.output_len / seconds

    (body, head), stream = weights, Load(1, 8, load.output_len)
    bits = ROUNDED_BITS.get(precision, 8 * bench.dtype.itemsize)
    bench.note(f"{name} one stream, tokens/s", single := rate(stream))
    bench.note(f"{name} one stream, TB/s", single * (body + head) * bits / 8e12)
    bench.note(f"{name} seeded stream, tokens/s", rate(stream, seeded=True, rounds=1))
    if precision == "fp8":
        for length, waves in [(10, 1), (4, 2)] if bench.tiny else [(1000, 1), (128, 3)]:
            pool = ours.scheduler.pool
            held = pool.count // math.ceil(2 * length / pool.block_size)
            full = Load(waves * min(held, ours.scheduler.max_sequences), length, length)
            print(full)
            bench.note(f"{name} {length} in and {length} out, tokens/s", rate(full, rounds=1))
    if name not in ("1b", "8b"):
        return runs
    long = Load(1, 16 * load.input_len, 1)
    bench.note(f"{name} first token after {long.input_len}, s", 1 / rate(long))
    flops = 2 * body * (load.input_len + load.output_len - 1) + 2 * head * load.output_len
    bench.note(f"{name} batch, tokens/s", batch := rate(load, rounds=3 if name == "1b" else 1))
    # Of the weights' matmuls alone.
    bench.note(f"{name} batch, TFLOP/s", batch / load.output_len * flops / 1e12)
    together: list[list[int]] = []
    seconds = bench.seconds(lambda _: together.extend(generate(ours, load, 0, seeded=True)), 1)
    bench.note(f"{name} seeded batch, tokens/s", load.requests * load.output_len / seconds)
    ours.scheduler.cache.reset_prefix_cache()
    alone = generate(ours, load._replace(requests=1), 0, seeded=True)
    assert together[0] == alone[0], "a seed did not repeat in a batch"
    print(f"a seed gave the same tokens alone and among {load.requests - 1} others")
    return runs


def builtin_flash(module: Any, *qkv: Any, scaling: float, **batch: Any) -> tuple[Any, None]:
    """The FlashAttention 2 inside torch. transformers' own choices would need a download."""
    if "cu_seq_lens_q" not in batch:  # a dry run, which only notes the cache's shapes
        return qkv[0].transpose(1, 2), None
    q, k, v = (x[0].transpose(0, 1) for x in qkv[:3])
    lengths = (batch[f"{what}_{of}"] for what in ("cu_seq_lens", "max_length") for of in "qk")
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, *lengths, 0.0, True, False, scale=scaling)[0][None], None


def baseline(bench: Bench, name: str) -> None:
    """transformers' continuous batching, at the best of a few settings. Its set-up is not timed."""
    model, load, best = build(bench, name), load_of(bench), 0.0
    if not (bench.tiny or is_flash_attn_3_available() or is_flash_attn_2_available()):
        transformers.AttentionInterface.register("builtin_flash", builtin_flash)
        model.config._attn_implementation = "builtin_flash"
    sampling = transformers.GenerationConfig(
        max_new_tokens=load.output_len, do_sample=True, top_k=0, eos_token_id=-1
    )
    for settings in [{"num_blocks": 64, "max_batch_tokens": 64}] if bench.tiny else TRIED:
        config = transformers.ContinuousBatchingConfig(
            max_requests_per_batch=load.requests, **settings
        )
        with model.continuous_batching_context_manager(
            generation_config=sampling, continuous_batching_config=config
        ) as manager:

            def generate(prompts: list[list[int]], manager: Any = manager) -> None:
                manager.add_requests(prompts, max_new_tokens=load.output_len)
                for _ in prompts:
                    result = manager.get_result(timeout=300)
                    assert result and len(result.generated_tokens) == load.output_len, result

            generate(load.prompts(1)[:2])
            seconds = bench.seconds(lambda number: generate(load.prompts(number)), rounds=1)
        rate = load.requests * load.output_len / seconds
        print(f"with {settings}: {rate:.0f} tokens/s")
        bench.note(f"{name} transformers, tokens/s", best := max(best, rate))
        release_memory()


def http(bench: Bench, name: str) -> None:
    """Through a gateway and Redis. The client is one Python process, which may be the limit."""
    try:
        import latentgate.cli
        import latentgate.gateway.app  # noqa: F401
        from benchmarks.running import temporary_cluster
        from latentgate.bench import Target, Workload, prose

        distribution("latentgate")  # the gateway states its version
    except ModuleNotFoundError as error:
        print(f"the HTTP path is left out: {error}")
        return
    if not shutil.which("redis-server"):
        print("the HTTP path is left out: there is no redis-server")
        return
    build(bench, name).save_pretrained(bench.folder)
    save_byte_tokenizer(bench.folder)
    release_memory()
    load, words = load_of(bench), prose()
    workloads = {
        "single": Workload(1, 3, 2, load.output_len),
        "batch": Workload(load.requests, load.requests, load.input_len // 6, load.output_len),
    }  # a token is a byte, and a word about six
    with temporary_cluster() as cluster:
        device = "cpu" if bench.tiny else "cuda:0"
        url = cluster.redis().url
        cluster.worker(url, bench.folder, "--device", device, "--no-speculate")
        server = cluster.gateway(url)
        server.wait_for_workers(str(bench.folder))
        target = Target(server.url, extra={"temperature": 1.0})
        for kind, workload in workloads.items():
            rates = [target.measure(workload, words) for _ in range(3)]
            bench.note(f"{name} HTTP {kind}, tokens/s", median(rates))
