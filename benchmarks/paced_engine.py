"""The `latentgate` command with the real text engine, on a runner that keeps a GPU's pace.

The pace is that of Llama-3.2-1B on an H100. The scheduler, templates, tokenizer, detokenizer and
worker loop are real, so the host does all its work but that of launching kernels.
"""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from latentgate import launch, supervisor
from latentgate.cli import app
from latentgate_models.loader.hub import locate
from latentgate_models.ops import SamplingRow
from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.inputs.processor import InputProcessor
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.runner.model_runner import ModelStep

STEP, SEQUENCE, PROMPT_TOKEN = 1.08e-3, 11.6e-6, 5.0e-6  # seconds


class PacedRunner:
    overlaps, invariant_kernels = True, False

    def __init__(self) -> None:
        self._free_at = 0.0  # when the device will have done what was launched

    def forward(self, step: ModelStep) -> None:
        prompt_tokens = sum(len(span.tokens) - 1 for span in step.spans)
        work = STEP + SEQUENCE * len(step.spans) + PROMPT_TOKEN * prompt_tokens
        self._free_at = max(self._free_at, time.perf_counter()) + work

    def sample(self, rows: Sequence[SamplingRow]) -> Callable[[], list[int]]:
        done_at = self._free_at

        def wait() -> list[int]:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return random.choices(range(1000, 20_000), k=len(rows))

        return wait


def load_engine(model: str, *_: object) -> TextEngine:
    inputs = InputProcessor(Vocabulary(locate(model), 49152, []), 8192, {})
    scheduler = Scheduler(BlockPool(40_000, 16), max_sequences=256, step_tokens=4096)
    runner: Any = PacedRunner()
    return TextEngine(runner, inputs, scheduler)


launch.load_engine = supervisor.load_engine = load_engine
if __name__ == "__main__":
    app()
