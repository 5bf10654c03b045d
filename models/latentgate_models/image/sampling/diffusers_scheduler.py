"""Steps one image with diffusers' own scheduler, for the solvers that have no sampler here."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from latentgate_models.image.sampling.prediction import NoiseLevel, Prediction


class SchedulerRun:
    """A scheduler keeps one image's history, and its sample in a scale of its own."""

    def __init__(self, scheduler: Any, skipped: int, x: Tensor) -> None:
        """`scheduler` has its timesteps set. `x` is at the level after the `skipped` ones."""
        self._scheduler = copy.deepcopy(scheduler)
        self._times = list(scheduler.timesteps[skipped:])
        if skipped and hasattr(scheduler, "set_begin_index"):
            self._scheduler.set_begin_index(skipped)
        # Some schedulers warn at a step unless they have scaled its input themselves.
        scale = self._scheduler.scale_model_input(torch.ones(()), self._times[0])
        self._sample = x[None] / float(scale)

    def step(self, prediction: Prediction, level: NoiseLevel, generator: torch.Generator) -> Tensor:
        scheduler = self._scheduler
        output = {
            "epsilon": prediction.noise,
            "sample": prediction.denoised,
            "v_prediction": level.alpha * prediction.noise - level.sigma * prediction.denoised,
        }[scheduler.config.prediction_type]
        taken = inspect.signature(scheduler.step).parameters
        options = {k: v for k, v in {"generator": generator, "eta": 0.0}.items() if k in taken}
        self._sample = scheduler.step(output[None], self._times.pop(0), self._sample, **options)[0]
        if not self._times:
            return self._sample[0]
        return scheduler.scale_model_input(self._sample, self._times[0])[0]


def input_scale(scheduler: Any, timestep: Tensor) -> float:
    """What the scheduler multiplies its sample by, to give the model's input."""
    return float(copy.deepcopy(scheduler).scale_model_input(torch.ones(()), timestep))
