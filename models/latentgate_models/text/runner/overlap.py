"""The runner for a device with a queue: a step is launched before the last one's tokens are read,
so the host's work hides behind the device's.

A sequence enters that step with a placeholder for its newest token, which the device fills in. Its
sampling row is made only once the token is known, so grammars and penalties overlap like anything
else. A sequence that turns out to have ended has wasted one row.
"""

from collections.abc import Callable, Sequence

from latentgate_models.ops import AsyncOps, SamplingRow
from latentgate_models.text.runner.model_runner import ModelRunner, ModelStep


class OverlapRunner(ModelRunner):
    """Its model must read its tokens through `Ops.embed`."""

    overlaps = True
    _ops: AsyncOps

    def forward(self, step: ModelStep) -> None:
        spans = list(step.spans)
        for i, row in step.placeholders.items():
            spans[i] = spans[i]._replace(tokens=[*spans[i].tokens[:-1], ~row])
        super().forward(ModelStep(spans, step.copies))

    def sample(self, rows: Sequence[SamplingRow]) -> Callable[[], list[int]]:
        return self._ops.sample_async(self._logits, rows)
