"""Where the engine's time goes: `python -m benchmarks.text_profile MODEL WORKLOAD...`.

One wave of a workload warms up, the next gives Python's share, and in a third each kernel is called
and timed apart. The operations are those that the whole workload needs of a native decoder.
"""

import sys
from collections import Counter
from os.path import commonprefix
from time import perf_counter
from typing import Any

import numpy as np

from latentgate.bench import WORKLOADS, Workload, prose
from latentgate_models.contract.text import Chat, Sampling
from latentgate_models.loader.checkpoint import read_config
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.runtime import program, thread_pool
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.decoder_config import DecoderConfig, read_decoder_config
from tests.text.checkpoints import job, run

KINDS = {"linear": "linear", "int16_linear": "linear", "attend": "attention"}


class Profile:
    """Stands between the thread pool and the code that runs its tables."""

    def __init__(self) -> None:
        self.apart, self.phase, self.seconds = False, "", Counter[str]()
        self._kinds: dict[int, str | None] = {}
        self._compiled, program.compiled = program.compiled, self._note
        self._run_caller, thread_pool._run_caller = thread_pool._run_caller, self._run

    def _note(self, kernel: Any, kinds: Any) -> Any:
        entry = self._compiled(kernel, kinds)
        self._kinds[entry.address] = KINDS.get(kernel.__name__)
        return entry

    def _run(self, control: Any, table: np.ndarray, counters: Any, threads: int) -> None:
        parts = [table]
        if self.apart:
            calls, words = np.split(table[1:], [3 * table[0]])
            parts = [
                np.r_[1, entry, n, 0, words[at:][:256]] for entry, n, at in calls.reshape(-1, 3)
            ]
        for part in parts:
            own, start = counters[: part[0] * len(counters) // table[0]], perf_counter()
            self._run_caller(control, part, own, threads)
            seconds, kind = perf_counter() - start, self._kinds[part[1]]
            self.seconds[f"{kind}, {self.phase}" if kind else "other kernels"] += seconds


def operations(config: DecoderConfig, prompts: list[list[int]], tokens: int) -> int:
    """Twice the products, with a prefix that all prompts share counted once."""
    shared, layers = len(commonprefix(prompts)), len(config.windows)  # noqa: RUF071
    positions = [*range(shared), *(i for p in prompts for i in range(shared, len(p) + tokens - 1))]
    mlp = config.chosen_experts * config.expert_width if config.experts else config.mlp_width
    layer = config.width * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * mlp)
    attention = 2 * config.heads * config.head_dim * sum(positions)
    head = config.width * config.vocabulary * tokens * len(prompts)
    return 2 * (layers * (layer * len(positions) + attention) + head)


def main(model: str, *names: str) -> None:
    profile, ops, folder, words = Profile(), CpuOps(quantize="auto"), locate(model), prose()
    engine: Any = load_text_engine(folder, ops, Limits())
    forward = engine.runner.forward

    def labelled(step: Any) -> None:
        prompt = any(len(span.tokens) > span.outputs for span in step.spans)
        profile.phase = "drafts" if ops._draft.active else "prefill" if prompt else "decode"
        forward(step)

    def chats(workload: Workload) -> list[Any]:
        tokens = workload.tokens if workload.unit == "tokens/s" else 1
        turns = (Chat([{"role": "user", "content": text}]) for text in workload.prompts(words))
        return [job(str(i), t, tokens, Sampling(0.7), seed=i) for i, t in enumerate(turns)]

    def wave(workload: Workload, apart: bool) -> float:
        profile.apart, profile.seconds, start = apart, Counter(), perf_counter()
        run(engine, *chats(workload)[: workload.at_once])
        return profile.seconds.total() / (perf_counter() - start)

    engine.runner.forward = labelled
    for name in names:
        jobs = chats(workload := WORKLOADS[name])
        prompts = [engine.prepare(each, []).choices[0].sequence.tokens for each in jobs]
        config = read_decoder_config(read_config(folder))
        print(f"{name}: {operations(config, prompts, jobs[0].request.max_tokens) / 1e9:.0f} GOP")
        _, in_kernels, _ = (wave(workload, apart) for apart in (False, False, True))
        for kind, seconds in sorted(profile.seconds.items()):
            print(f"  {kind}: {in_kernels * seconds / profile.seconds.total():.0%}")
        print(f"  Python: {1 - in_kernels:.0%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
