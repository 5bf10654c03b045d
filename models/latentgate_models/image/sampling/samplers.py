"""Samplers. Each takes a state and the model's prediction for it, and returns the next state.

They use only α and σ, so each works on every schedule and with every kind of prediction. α2 and
σ2 belong to the level being stepped to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Generator, Tensor

from latentgate_models.image.sampling.diffusers_scheduler import SchedulerRun
from latentgate_models.image.sampling.noise import draw_noise
from latentgate_models.image.sampling.prediction import NoiseLevel, Prediction
from latentgate_models.image.sampling.schedules import Timesteps

LANGEVIN_REPEATS = 4  # moves at each level
LANGEVIN_RATE = 0.2  # a / σ²


@dataclass(frozen=True, slots=True)
class SamplerState:
    """All the state of one image's sampling. The model is next evaluated on `x` at `level`."""

    x: Tensor
    timesteps: Timesteps
    generator: Generator  # it drew the first x, and draws the noise of each step
    step: int = 0  # index of x's level
    stage: int = 0  # model evaluations since x reached this level
    previous: Prediction | None = None  # what a second-order sampler remembers
    run: SchedulerRun | None = None

    @property
    def level(self) -> NoiseLevel:
        return self.timesteps.levels[self.step]

    @property
    def next_level(self) -> NoiseLevel:
        return self.timesteps.levels[self.step + 1]

    @property
    def steps(self) -> int:
        return len(self.timesteps.levels) - 1

    def advance(self, x: Tensor, previous: Prediction | None = None) -> "SamplerState":
        return replace(self, x=x, step=self.step + 1, stage=0, previous=previous)

    def noise(self) -> Tensor:
        return draw_noise(self.generator, self.x.shape).to(self.x)


Sampler = Callable[[SamplerState, Prediction], SamplerState]


def euler(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Euler's method on the probability-flow ODE, in the variables that make its paths straightest.

    With u = σ / (α + σ) and y = x / (α + σ), every schedule has dy/du = noise − denoised.
    """
    return state.advance(prediction.at(state.next_level))


def euler_a(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Euler ancestral: DDPM's step, between Euler's levels."""
    return state.advance(_ancestral(state, prediction.denoised, large_variance=False))


def heun(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Heun's method: an Euler step, then a second evaluation that gives the mean slope."""
    if (first := state.previous) is None:
        return state.advance(prediction.at(state.next_level), previous=prediction)
    before, current = state.timesteps.levels[state.step - 1], state.level
    scale = current.alpha + current.sigma
    du = current.sigma / scale - before.sigma / (before.alpha + before.sigma)
    slope_change = (prediction.noise - prediction.denoised) - (first.noise - first.denoised)
    return replace(state, x=state.x + scale * du / 2 * slope_change, previous=None)


def dpmpp_2m(state: SamplerState, prediction: Prediction) -> SamplerState:
    """DPM-Solver++(2M) (Lu et al., 2022): extrapolates the denoised image in log(α / σ)."""
    return state.advance(
        _second_order(state, prediction, prediction.at(state.next_level), 1), previous=prediction
    )


def dpmpp_2m_sde(state: SamplerState, prediction: Prediction) -> SamplerState:
    """SDE-DPM-Solver++(2M) (Lu et al., 2022), whose first-order part is the ancestral step."""
    x = _ancestral(state, prediction.denoised, large_variance=False)
    return state.advance(_second_order(state, prediction, x, 2), previous=prediction)


def ddim(state: SamplerState, prediction: Prediction) -> SamplerState:
    """DDIM (Song et al., 2021). It is `euler` unless the checkpoint bounds the denoised image."""
    return euler(state, Prediction(_bounded(state, prediction), prediction.noise))


def ddpm(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Ancestral sampling (Ho et al., 2020): a draw from q(x' | x, denoised)."""
    return state.advance(
        _ancestral(state, _bounded(state, prediction), state.timesteps.large_variance)
    )


def euler_maruyama(state: SamplerState, prediction: Prediction) -> SamplerState:
    """The reverse SDE (Song et al., 2021): the ODE's drift, a further g²·score / 2, and g·dW."""
    σ, σ2 = state.level.sigma, state.next_level.sigma
    # g²·dt to first order. This form stays finite at pure noise and is zero for the last step.
    variance = _forward_step(state)[1] * (σ2 / σ) ** 2
    drifted = prediction.at(state.next_level) - variance / (2 * σ) * prediction.noise
    return state.advance(drifted + math.sqrt(variance) * state.noise())


def langevin(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Annealed Langevin dynamics (Song and Ermon, 2019): x += (a/2)·score + √a·z at each level.

    The plain rule leaves more noise than the level has, which a network takes for texture. So, as
    in consistent annealing (Jolicoeur-Martineau et al., 2021), z only tops the noise up to the
    level's, which is √a to first order, and a level's last move lands on the next level.
    """
    last = state.stage + 1 == LANGEVIN_REPEATS
    goal = state.next_level if last else state.level
    left = min((1 - LANGEVIN_RATE / 2) * state.level.sigma, goal.sigma)  # noise after the drift
    x = (
        prediction.at(replace(goal, sigma=left))
        + math.sqrt(goal.sigma**2 - left**2) * state.noise()
    )
    return state.advance(x) if last else replace(state, x=x, stage=state.stage + 1)


def lcm(state: SamplerState, prediction: Prediction) -> SamplerState:
    """Consistency sampling (Song et al., 2023): the denoised image, with all-new noise."""
    return euler(state, Prediction(_bounded(state, prediction), state.noise()))


def scheduler(state: SamplerState, prediction: Prediction) -> SamplerState:
    """The checkpoint's own scheduler, as diffusers implements it."""
    timesteps = state.timesteps
    run = state.run or SchedulerRun(timesteps.scheduler, timesteps.skipped, state.x)
    return replace(state.advance(run.step(prediction, state.level, state.generator)), run=run)


SAMPLERS: dict[str, Sampler] = {
    sampler.__name__: sampler
    for sampler in (
        *(euler, euler_a, heun, dpmpp_2m, dpmpp_2m_sde, ddim, ddpm),
        *(euler_maruyama, langevin, lcm, scheduler),
    )
}


def _second_order(state: SamplerState, prediction: Prediction, x: Tensor, rate: int) -> Tensor:
    """Corrects the first-order step `x`. Old noise decays as exp(−rate·h): 1 ODE, 2 SDE."""
    current, next_level = state.level, state.next_level
    if state.previous is None or next_level.sigma == 0:
        return x
    h = _log_snr(next_level) - _log_snr(current)
    h_before = _log_snr(current) - _log_snr(state.timesteps.levels[state.step - 1])
    weight = -next_level.alpha * math.expm1(-rate * h) * h / (2 * h_before) if h_before else 0
    return x + weight * (prediction.denoised - state.previous.denoised)


def _ancestral(state: SamplerState, denoised: Tensor, large_variance: bool) -> Tensor:
    σ, α2, σ2 = state.level.sigma, state.next_level.alpha, state.next_level.sigma
    decay, added = _forward_step(state)
    mean = decay * (σ2 / σ) ** 2 * state.x + α2 * added / σ**2 * denoised
    variance = added if large_variance and σ2 > 0 else added * (σ2 / σ) ** 2
    return mean + math.sqrt(variance) * state.noise()


def _forward_step(state: SamplerState) -> tuple[float, float]:
    """How the forward process gets here from the next level: x = decay·x' + √added·z."""
    decay = state.level.alpha / state.next_level.alpha if state.level.alpha else 0.0
    return decay, max(state.level.sigma**2 - (decay * state.next_level.sigma) ** 2, 0.0)


def _bounded(state: SamplerState, prediction: Prediction) -> Tensor:
    bound = state.timesteps.clip_sample_range
    return prediction.denoised if bound is None else prediction.denoised.clamp(-bound, bound)


def _log_snr(level: NoiseLevel) -> float:
    return math.log(level.alpha / level.sigma) if level.alpha else -math.inf
