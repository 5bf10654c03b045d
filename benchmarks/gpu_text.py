"""The text parts of `benchmarks.gpu`. Tokens are sampled at temperature 1, with no speculation."""

import atexit
import gc
import shutil
import time
from importlib.metadata import distribution
from typing import Any, NamedTuple

import torch
import transformers
from msgspec import structs
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from benchmarks import hybrid_checkpoint
from benchmarks.gpu import Bench
from latentgate_models.contract.text import Sampling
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
TINY = SMALL | {"vocab_size": 1000, "num_hidden_layers": 4, "moe_intermediate_size": 8}
# Of a weight, with its share of the scales. Parts that end in one of these are rounded at load.
ROUNDED_BITS = {"fp8": 8, "int4": 4.5}
ORACLE_BYTES = 30 << 30  # a larger model leaves the GPU to the engine, and is checked on the CPU
SAMPLING = Sampling(temperature=1.0)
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


def build(bench: Bench, name: str) -> Any:
    config = transformers.AutoConfig.for_model(**CONFIGS[name] | (TINY if bench.tiny else {}))
    with torch.device(bench.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype).eval()


def save(bench: Bench, name: str) -> Any:
    model = build(bench, name)
    model.save_pretrained(bench.folder, max_shard_size="5GB")
    save_byte_tokenizer(bench.folder)
    return model


def check(engine: Any, model: Any, load: Load, tolerance: float) -> None:
    """Against transformers. An error in the logic would move a logprob by about their spread."""
    for options in {"logprobs": 0}, {}:  # steps overlap only in the second
        prompts = [random_tokens(n, 10**6 + n + len(options)) for n in (3, 20, load.input_len + 50)]
        logs = run(engine, *(job(str(i), each, 16, **options) for i, each in enumerate(prompts)))
        for prompt, log in zip(prompts, logs, strict=True):
            theirs = logprobs(model, prompt, tokens_of(log))  # [16, vocabulary]
            chosen = theirs[range(16), tokens_of(log)]
            ours = torch.tensor([d.logprob.value for d in deltas(log)]) if options else chosen
            error = max((theirs.amax(1) - chosen).mean(), (ours - chosen).abs().mean())
            assert error < tolerance * theirs.std(), f"logprobs are off transformers' by {error}"


def start(bench: Bench, name: str, precision: Any) -> Any:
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
    engine = load_text_engine(bench.folder, ops, limits, speculate=False)
    bench.note(f"{name} start, s", time.perf_counter() - began)
    return engine


def weights_read(model: Any) -> tuple[float, int]:
    """For one token: of the layers, and of the head."""
    config = model.config
    share = config.num_experts_per_tok / config.num_experts if "moe" in config.model_type else 1
    layers = model.model.layers.named_parameters()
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


def engine(bench: Bench, name: str) -> None:
    precision = next((each for each in ROUNDED_BITS if name.endswith(each)), "auto")
    model, load = save(bench, name.removesuffix(f"-{precision}")), load_of(bench)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.copy_(dequantize(round_weight(weight.data, precision)))
    if sum(each.nbytes for each in model.parameters()) > ORACLE_BYTES:
        model.cpu()
    ours = start(bench, name, precision)
    check(ours, model, load, 0.5 if precision == "fp8" else 0.2)  # FP8 rounds activations too
    gc.freeze()  # as a worker does
    atexit.register(gc.unfreeze)  # or Triton lists its objects as leaks

    def rate(work: Load, seeded: bool = False, rounds: int = 3) -> float:
        seconds = bench.seconds(lambda number: generate(ours, work, number, seeded), rounds)
        return work.requests * work.output_len / seconds

    (body, head), stream = weights_read(model), Load(1, 8, load.output_len)
    bits = ROUNDED_BITS.get(precision, 8 * bench.dtype.itemsize)
    bench.note(f"{name} one stream, tokens/s", single := rate(stream))
    bench.note(f"{name} one stream, TB/s", single * (body + head) * bits / 8e12)
    if precision == "fp8":
        for length in (10, 4) if bench.tiny else (1000, 128):
            full = Load(4 * load.requests, length, length)
            bench.note(f"{name} {length} in and {length} out, tokens/s", rate(full, rounds=1))
    if name not in ("1b", "8b"):
        return
    long = Load(1, 16 * load.input_len, 1)
    bench.note(f"{name} first token after {long.input_len}, s", 1 / rate(long))
    flops = 2 * body * (load.input_len + load.output_len - 1) + 2 * head * load.output_len
    bench.note(f"{name} batch, tokens/s", batch := rate(load))
    # Of the weights' matmuls alone.
    bench.note(f"{name} batch, TFLOP/s", batch / load.output_len * flops / 1e12)
    bench.note(f"{name} seeded stream, tokens/s", rate(stream, seeded=True))
    bench.note(f"{name} seeded batch, tokens/s", rate(load, seeded=True, rounds=1))
    alone = generate(ours, load._replace(requests=1), 9 * load.requests, seeded=True)
    ours.scheduler.cache.reset_prefix_cache()
    assert generate(ours, load, 9, seeded=True)[0] == alone[0], "a seed did not repeat in a batch"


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
        gc.collect()
        torch.cuda.empty_cache()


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
    save(bench, name)
    torch.cuda.empty_cache()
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
            bench.note(f"{name} HTTP {kind}, tokens/s", target.measure(workload, words))
