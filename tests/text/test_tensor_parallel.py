"""Ranks on gloo give one rank's tokens and logprobs, bit for bit, from a share of the memory."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.tensor_parallel import tensor_parallel
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.loader.quantized import LAYOUTS, quantize
from tests.processes import eventually
from tests.text import families
from tests.text.checkpoints import PROMPTS, deltas, job, run, save_adapter, save_random

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 264}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
# name -> family, its options, a quantized layout
CHECKPOINTS = {
    "native, tied, with an adapter": ("qwen2", {"tie_word_embeddings": True}, None),
    "native, packed in another order": ("llama", {"num_key_value_heads": 4}, "gptq desc_act"),
    "native experts, packed": ("mixtral", EXPERTS, "awq"),
    "transformers, packed": ("llama", {"hidden_act": "gelu"}, "fp8 by block"),
    "transformers' experts, sinks": ("gpt_oss", families.PAGED["gpt_oss"], None),
    "latent attention": ("deepseek_v3", families.DEEPSEEK, None),
    "recurrent": ("qwen3_5_text", families.DELTA_RULE, None),
}


def results(backend, folder):
    """What it says, and the bytes of a cache block."""
    adapters = {path.name: path for path in folder.glob("adapter")}
    ops = backend(1, "auto")
    limits = Limits(cache_bytes=8 << 20, step_tokens=50)
    engine = load_text_engine(folder, ops, limits, adapters, speculate=False)
    jobs = [
        job(f"{model} {i}", prompt, 6, Sampling(), model, seed=i, logprobs=2)
        for i, prompt in enumerate(PROMPTS)
        for model in ("m", *adapters)
    ]
    said = [repr(deltas(log)) for log in run(engine, *jobs)]
    return said, ops.kv_cache(1, 1, 4, 16).nbytes


class Counting(CpuOps):
    packed = 0

    def pack(self, weight, bias=None, exact=False):
        Counting.packed += 0 if exact else weight.shape.numel()
        return super().pack(weight, bias, exact)


def measure(backend, folders):
    found = []
    for folder in folders:
        Counting.packed = 0
        found.append([*results(backend, folder), Counting.packed])
    return found


def rank_main(rank, ranks, root, folders):
    dist.init_process_group("gloo", f"file://{root}/store", world_size=ranks, rank=rank)
    Path(root, f"{rank}.json").write_text(json.dumps(measure(tensor_parallel(Counting), folders)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = []
    for name, (family, options, layout) in CHECKPOINTS.items():
        made.append(folder := tmp_path_factory.mktemp("model") / family)
        save_random(folder, family, **SIZES | options)
        if layout:
            quantize(folder, LAYOUTS[layout])
        if "adapter" in name:
            save_adapter(folder, folder / "adapter", target_modules="all-linear")
    return made


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_match_one(folders, tmp_path, ranks):
    torch.multiprocessing.spawn(rank_main, (ranks, tmp_path, folders), ranks)
    alone = measure(Counting, folders)
    for rank in range(ranks):
        own = json.loads((tmp_path / f"{rank}.json").read_text())
        for name, (said, cache, weights), whole in zip(CHECKPOINTS, own, alone, strict=True):
            assert said == whole[0], name
            assert cache == whole[1] / ranks and weights < 1.05 * whole[2] / ranks, name


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_stream_survives_the_death_of_a_rank(folders, cluster, ranks):
    url, model = cluster.redis().url, str(folders[0])
    gateway = cluster.gateway(url)
    group = cluster.worker(url, model, "--tensor-parallel", ranks)
    single = cluster.worker(url, model, "--threads", 1)
    gateway.wait_for_workers(model, 2)
    family = psutil.Process(group.popen.pid).children()
    followers = [each for each in family if "spawn_main" in " ".join(each.cmdline())]
    assert len(followers) == ranks - 1
    single.signal(signal.SIGSTOP)
    gateway.wait_for_workers(model, 1)
    body = {"model": model, "prompt": "go", "seed": 1, "max_tokens": 400}
    body["extra_body"] = {"ignore_eos": True}
    stream = gateway.openai.completions.create(**body, stream=True)
    text = next(stream).choices[0].text
    followers[-1].kill()
    assert group.popen.wait(30) == 1
    eventually(lambda: not any(e.is_running() and e.status() != "zombie" for e in followers))
    single.signal(signal.SIGCONT)
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert re.search("replayed=[1-9]", single.output())
    assert text == gateway.openai.completions.create(**body).choices[0].text
