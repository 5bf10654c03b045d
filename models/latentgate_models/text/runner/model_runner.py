"""Runs one step's forward pass, and samples from its logits, which never leave the runner.

Everything that goes in or comes out is plain data. Sampling is a call of its own because a row's
grammar mask and penalties depend on the token before it, which may be a draft of the same step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from latentgate_models.ops import AsyncOps, Logprobs, Ops, SamplingRow, Span
from latentgate_models.text.models.base import Model


class ModelStep(NamedTuple):
    spans: list[Span]
    copies: Sequence[tuple[int, int]] = ()  # (from, to) blocks, in order, before the spans
    # Span i ends in a placeholder, for the token of row `placeholders[i]` of the last `sample`.
    placeholders: Mapping[int, int] = {}


class ModelRunner:
    overlaps = False  # whether a step may be launched before the last one's tokens are read

    def __init__(self, model: Model, ops: Ops, vocabulary: int | None = None) -> None:
        """With `vocabulary`, only that many of the first tokens can be sampled."""
        self.model, self._ops, self._vocabulary = model, ops, vocabulary
        self.invariant_kernels = isinstance(ops, AsyncOps) and ops.invariant_kernels
        self._logits = Tensor()  # [outputs, vocabulary]

    def forward(self, step: ModelStep) -> None:
        """Its spans' outputs, in order, are the rows that `sample` and `logprobs` refer to."""
        logits = self.model.forward(step.spans, step.copies)
        self._logits = logits[:, : self._vocabulary] if self._vocabulary else logits

    def sample(self, rows: Sequence[SamplingRow]) -> Callable[[], list[int]]:
        """The result waits for a token for each row, as `Ops.sample` gives them."""
        tokens = self._ops.sample(self._logits, rows)
        return lambda: tokens

    def logprobs(self, rows: list[int], tokens: list[int], top: int) -> list[Logprobs]:
        return self._ops.logprobs(self._logits, rows, tokens, top)
