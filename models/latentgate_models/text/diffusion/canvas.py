"""One block being refined, and what refines it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from latentgate_models.ops import SamplingRow
from latentgate_models.text.outputs.choice import Choice


@dataclass(eq=False)
class Canvas:
    choice: Choice
    before: list[int]  # the prompt and the settled blocks
    left: int  # tokens still to write, this block's included
    noise: torch.Generator  # keyed by (seed, choice, block)
    memory: Any = None  # the denoiser's own; it passes from each block to the next
    steps_taken: int = 0
    settled: list[int] | None = None  # -1 stands for a token that could not be chosen

    def sampling_rows(self, rows: range) -> list[SamplingRow]:
        usual = self.choice.sampling_row(0)
        uniforms = torch.rand(len(rows), generator=self.noise).tolist()
        return [usual._replace(row=row, uniform=u) for row, u in zip(rows, uniforms, strict=True)]


class Denoiser(Protocol):
    block: int  # tokens
    fills: bool  # whether it can write up to a suffix

    def step(self, canvases: Sequence[Canvas]) -> None:
        """One pass of the network over them all. Sets `settled` on those that are finished."""
