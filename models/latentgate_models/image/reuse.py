"""Step caching: a lossy option that skips the network while its output should hardly move.

The last two looks say how fast the output changes as x does. That rate, times the way that x has
come since, estimates how stale the last output is.
"""

from dataclasses import dataclass

from torch import Tensor

from latentgate_models.image.samplers import Walk

EARLY = 0.15  # the share of steps, which set the layout, that always look


@dataclass
class Reuse:
    """For one image."""

    tolerance: float  # the staleness allowed, as a share of the output's size
    output: Tensor | None = None
    _x: Tensor | None = None
    _rate: float = float("inf")

    def holds(self, walk: Walk) -> bool:
        """Whether `output` will do for this step. The early steps and the last always look."""
        if self._x is None or not EARLY * walk.steps <= walk.step < walk.steps - 1:
            return False
        return self._rate * _size(walk.x - self._x) < self.tolerance

    def note(self, walk: Walk, output: Tensor) -> None:
        if self._x is not None and self.output is not None:
            change = _size(output - self.output) / max(_size(output), 1e-12)
            self._rate = change / max(_size(walk.x - self._x), 1e-12)
        self._x, self.output = walk.x, output


def _size(x: Tensor) -> float:
    return float(x.abs().mean())
