"""Text engines on the CUDA back end against transformers."""

import pytest
import torch

from latentgate_models.contract.text import Sampling
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.runner.overlap import OverlapRunner
from tests.gpu.oracle import logprobs
from tests.ops import backends
from tests.text.checkpoints import deltas, job, random_tokens, run, save_random, tokens_of

FAMILIES = {
    "llama": {"head_dim": 64, "attention_bias": True},
    "qwen3": {
        "head_dim": 128,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "gemma2": {"head_dim": 16, "sliding_window": 21},  # transformers' own layers, on our attention
}


@pytest.fixture(params=backends.CUDA)
def ops(request):
    return backends.make(request.param)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens(tmp_path, ops, family):
    on_gpu = ops.device.type == "cuda"
    # On a GPU the first step is too large for a graph. The interpreter needs a small task.
    lengths, count = ((1, 37, 140, 300, 301), 80) if on_gpu else ((2, 23), 2)
    options = FAMILIES[family] | {"num_hidden_layers": 2}
    model = save_random(tmp_path, family, ops.dtype, **options)
    engine = load_text_engine(tmp_path, ops, Limits(64 << 20, step_tokens=600))
    assert isinstance(engine.runner, OverlapRunner)
    prompts = [random_tokens(length, seed=length) for length in lengths]

    def generate(**asked):
        jobs = [job(str(i), prompt, count, **asked) for i, prompt in enumerate(prompts)]
        logs = run(engine, *jobs)
        exact = torch.cat([*map(logprobs, [model] * len(logs), prompts, map(tokens_of, logs))])
        chosen = torch.tensor([token for log in logs for token in tokens_of(log)])
        return logs, exact.gather(1, chosen[:, None])[:, 0], exact.amax(1)

    _, of_chosen, of_best = generate()
    logs, expected, _ = generate(sampling=Sampling(temperature=1.0), logprobs=0)
    ours = torch.tensor([delta.logprob.value for log in logs for delta in deltas(log)])

    # The yardstick is how far transformers itself moves in the same precision.
    rounded = type(model).from_pretrained(tmp_path, dtype=ops.dtype, attn_implementation="eager")
    given = prompts[-1], tokens_of(logs[-1])
    drift = logprobs(model, *given) - logprobs(rounded, *given)
    allowed = 2 * drift.abs().mean() + 1e-4
    assert (ours - expected).abs().mean() <= allowed
    assert (ours - expected).abs().max() <= 20 * allowed
    assert (of_best - of_chosen).mean() <= allowed
    assert (of_best - of_chosen).max() <= 20 * allowed
