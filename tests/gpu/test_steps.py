"""Whole steps on the CUDA back end: graphs of transformers' networks, and exact repeats."""

import pytest
import torch
from msgspec import structs

from latentgate_models.contract.text import Sampling
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.gpu.recorded import record_graphs
from tests.ops import backends
from tests.text.checkpoints import deltas, greedy, job, random_tokens, run, save_random, tokens_of
from tests.text.families import DELTA_RULE, GEMMA_4, PAGED

WARM = Sampling(temperature=1.0)
SLOW = pytest.mark.slow
FAMILIES = PAGED | {"qwen3_5_text": DELTA_RULE, "gemma4_text": GEMMA_4}


def seeded(*args, **options):
    return structs.replace(job(*args, **options), seeded=True)


@SLOW
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "gemma4_text", "gpt2", "gpt_oss", "deepseek_v3"]
)
@pytest.mark.parametrize("name", [backends.INTERPRETED])
def test_a_replayed_pass_of_transformers_network(tmp_path, monkeypatch, name, family):
    ops, model = backends.make(name), save_random(tmp_path, family, **FAMILIES[family])
    ops.invariant_kernels, graphs = False, record_graphs(monkeypatch)
    engine = load_text_engine(tmp_path, ops, Limits(8 << 20), speculate=False)
    prompts = [random_tokens(length, length) for length in (1, 2, 3, 4)]
    counts = 3, 5, 5, 5  # so three rows replay what four recorded
    logs = run(engine, *map(job, "abcd", prompts, counts))
    assert list(map(tokens_of, logs)) == list(map(greedy, [model] * 4, prompts, counts))
    assert sum(graph.replays for graph in graphs.values()) >= 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", [backends.ON_GPU])
def test_transformers_networks_are_captured_at_the_start(tmp_path, name, family):
    save_random(tmp_path, family.split()[0], **FAMILIES[family] | {"dtype": torch.bfloat16})
    engine = load_text_engine(tmp_path, ops := backends.make(name), Limits(8 << 20, step_tokens=40))
    captured = dict(ops._graphs._known)
    run(engine, job("a", random_tokens(30), 9), job("b", random_tokens(3), 9, WARM))
    assert engine.runner.overlaps and all(map(callable, captured.values()))
    assert ops._graphs._known == captured


@pytest.mark.parametrize("name", backends.CUDA)
def test_only_a_seed_or_temperature_0_takes_the_invariant_kernels(tmp_path, name):
    save_random(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2)
    engine = load_text_engine(tmp_path, ops := backends.make(name), Limits(8 << 20))
    prompt, cached = random_tokens(65), []
    for each, invariant in [
        (job("usual", prompt, 1, WARM), False),
        (seeded("seeded", prompt, 1, WARM), True),
        (job("greedy", prompt, 1), True),
        (job("usual again", prompt, 1, WARM), False),
    ]:
        cached.append(run(engine, each)[0][-1].cached_tokens)
        assert ops._invariant == invariant
    assert cached == [0, 0, 64, 64]  # neither kind reads the other's blocks


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("granitemoe", {"quantize": "int4"}),
        ("llama", {"quantize": "fp8", "fp8_cache": True}),
    ],
)
@pytest.mark.parametrize("name", [pytest.param("interpreted", marks=SLOW), backends.ON_GPU])
def test_a_seed_repeats_alone_and_among_others(tmp_path, monkeypatch, name, family, options):
    if name == "interpreted" and backends.HAS_GPU:
        pytest.skip("the kernels run on the GPU instead")
    backends.add_in_order(monkeypatch)
    others, length, count, width = (255, 400, 100, 1024) if name == "gpu" else (2, 20, 3, 64)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    save_random(tmp_path, family, torch.bfloat16, **sizes)
    engine = load_text_engine(
        tmp_path, backends.make(name, **options), Limits(256 << 20, None, 256, 2 * length)
    )
    ours = seeded("ours", random_tokens(length), count, WARM, seed=7, logprobs=0)
    crowd = [
        job(str(i), random_tokens(length - 5 + i % 5, i), 3, WARM) for i in range(1, others + 1)
    ]
    [alone], [cached] = run(engine, ours), run(engine, ours)
    engine.scheduler.cache.reset_prefix_cache()
    among = run(engine, *crowd[:2], ours, *crowd[2:])[2]
    engine.scheduler.cache.reset_prefix_cache()
    [resumed] = run(engine, ours, log=alone[: count // 2])
    assert deltas(alone) == deltas(cached) == deltas(among) == deltas(resumed)
