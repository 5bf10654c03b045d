"""The runner of a tensor parallel group's first rank, which alone schedules and samples.

The other ranks run each forward pass with it. `ops/tensor_parallel.py` divides the work.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from latentgate_models.ops import Span
from latentgate_models.text.models.vision.prompt import has_image_tokens
from latentgate_models.text.runner.model_runner import ModelRunner, ModelStep


class Followers(Protocol):
    def running(self, step: ModelStep) -> AbstractContextManager[None]:
        """Gives `step` to the other ranks' runners, for the caller to run within the block."""


class TensorParallelRunner(ModelRunner):
    def __init__(self, own: ModelRunner, followers: Followers) -> None:
        """Steps do not overlap, since the other ranks could not fill in a placeholder."""
        super().__init__(own.model, own._ops)
        self._followers = followers

    def forward(self, step: ModelStep) -> None:
        with self._followers.running(step._replace(spans=list(map(_lightened, step.spans)))):
            super().forward(step)


def _lightened(span: Span) -> Span:
    """Images' features take megabytes, which a span that has none of their tokens never reads."""
    if not span.images or has_image_tokens(span):
        return span
    features = replace(span.images.features, values=span.images.features.values[:, :0].clone())
    return span._replace(images=replace(span.images, features=features))
