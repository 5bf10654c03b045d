"""Step caching: a lossy option that skips the network while its output should hardly move.

The last two evaluations say how fast the output changes as x does. That rate, times the distance
that x has moved since, estimates how stale the last output is.
"""

from dataclasses import dataclass

from torch import Tensor

from latentgate_models.image.sampling.samplers import SamplerState

EARLY = 0.15  # the share of steps, which set the layout, that are never skipped


@dataclass
class StepCache:
    """For one image."""

    tolerance: float  # the staleness allowed, as a share of the output's size
    output: Tensor | None = None
    _x: Tensor | None = None
    _rate: float = float("inf")

    def is_valid(self, state: SamplerState) -> bool:
        """Whether `output` will do for this step. Early steps and the last are never skipped."""
        if self._x is None or not EARLY * state.steps <= state.step < state.steps - 1:
            return False
        return self._rate * _mean_abs(state.x - self._x) < self.tolerance

    def update(self, state: SamplerState, output: Tensor) -> None:
        if self._x is not None and self.output is not None:
            change = _mean_abs(output - self.output) / max(_mean_abs(output), 1e-12)
            self._rate = change / max(_mean_abs(state.x - self._x), 1e-12)
        self._x, self.output = state.x, output


def _mean_abs(x: Tensor) -> float:
    return float(x.abs().mean())
