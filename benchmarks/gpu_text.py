"""The text parts of `benchmarks.gpu`. Tokens are sampled at temperature 1, with no speculation."""

import gc
import time
from importlib.metadata import distribution
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from benchmarks.gpu import Bench
from latentgate_models.contract.text import Sampling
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
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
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
    shape = SMALL | {"vocab_size": 1000} if bench.tiny else LLAMA | SHAPES[name]
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=name == "1b")
    with torch.device(bench.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype).eval()


def save(bench: Bench, name: str) -> Any:
    model = build(bench, name)
    model.save_pretrained(bench.folder, max_shard_size="5GB")
    save_byte_tokenizer(bench.folder)
    return model


def check(engine: Any, model: Any, load: Load) -> None:
    """Against transformers. An error in the logic would move a logprob by about their spread."""
    for options in {"logprobs": 0}, {}:  # steps overlap only in the second
        prompts = [random_tokens(n, 10**6 + n + len(options)) for n in (3, 20, load.input_len + 50)]
        logs = run(engine, *(job(str(i), each, 16, **options) for i, each in enumerate(prompts)))
        for prompt, log in zip(prompts, logs, strict=True):
            theirs = logprobs(model, prompt, tokens_of(log))  # [16, vocabulary]
            chosen = theirs[range(16), tokens_of(log)]
            ours = torch.tensor([d.logprob.value for d in deltas(log)]) if options else chosen
            error = max((theirs.amax(1) - chosen).mean(), (ours - chosen).abs().mean())
            assert error < 0.2 * theirs.std(), f"logprobs differ from transformers' by {error}"


def engine(bench: Bench, name: str) -> None:
    model, load = save(bench, name), load_of(bench)
    if bench.tiny:
        from latentgate_models.ops.reference import ReferenceOps as Ops
    else:
        from latentgate_models.ops.cuda.backend import CudaOps as Ops
    ops = Ops()
    usual = Limits.usual(ops)
    limits = Limits(None, 16 * load.input_len + 64, usual.max_sequences, usual.step_tokens)
    began = time.perf_counter()
    ours = load_text_engine(bench.folder, ops, limits, speculate=False)
    bench.note(f"{name} start, s", time.perf_counter() - began)
    check(ours, model, load)
    gc.freeze()  # as a worker does

    def seconds(work: Load) -> float:
        def generate(number: int) -> None:
            prompts = enumerate(work.prompts(number))
            logs = run(
                ours, *(job(str(i), p, work.output_len, SAMPLING, seed=i) for i, p in prompts)
            )
            assert all(log[-1].output_tokens == work.output_len for log in logs)

        return bench.seconds(generate)

    body, head = sum(map(torch.numel, model.model.layers.parameters())), model.lm_head.weight
    rate = load.output_len / seconds(Load(1, 8, load.output_len))
    bench.note(f"{name} one stream, tokens/s", rate)
    bench.note(f"{name} one stream, TB/s", rate * (body * head.itemsize + head.nbytes) / 1e12)
    long = Load(1, 16 * load.input_len, 1)
    bench.note(f"{name} first token after {long.input_len}, s", seconds(long))
    rate = load.requests / seconds(load)
    flops = 2 * body * (load.input_len + load.output_len - 1) + 2 * head.numel() * load.output_len
    bench.note(f"{name} batch, tokens/s", rate * load.output_len)
    bench.note(f"{name} batch, TFLOP/s", rate * flops / 1e12)  # of the weights' matmuls alone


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
    """Through `latentgate serve`. The client is one Python process, which may be the limit."""
    try:
        import latentgate.cli
        import latentgate.gateway.app  # noqa: F401
        from benchmarks.running import temporary_cluster
        from latentgate.bench import Target, Workload, prose

        distribution("latentgate")  # the gateway states its version
    except ModuleNotFoundError as error:
        print(f"the HTTP path is left out: {error}")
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
        server = cluster.serve("--model", bench.folder, "--device", device, "--no-speculate")
        target = Target(server.url, extra={"temperature": 1.0})
        for kind, workload in workloads.items():
            bench.note(f"{name} HTTP {kind}, tokens/s", target.measure(workload, words))
