"""Samplers. Each takes a walk and the network's estimate at it, and returns the next walk.

They use only α and σ, so each works on every schedule and with every kind of prediction. α2 and
σ2 belong to the level being stepped to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from latentgate_models.image.denoiser import Estimate, Level
from latentgate_models.image.noise import fresh_noise
from latentgate_models.image.schedules import Path

LANGEVIN_REPEATS = 4  # moves at each level
LANGEVIN_RATE = 0.2  # a / σ²


@dataclass(frozen=True, slots=True)
class Walk:
    """All the state of one image's sampling. The network is next asked about `x` at `level`."""

    x: Tensor
    path: Path
    seed: int
    step: int = 0  # index of x's level
    stage: int = 0  # looks at the network since x reached this level
    earlier: Estimate | None = None  # what a second-order sampler remembers

    @property
    def level(self) -> Level:
        return self.path.levels[self.step]

    @property
    def target(self) -> Level:
        return self.path.levels[self.step + 1]

    @property
    def steps(self) -> int:
        return len(self.path.levels) - 1

    def moved(self, x: Tensor, earlier: Estimate | None = None) -> "Walk":
        return Walk(x, self.path, self.seed, self.step + 1, 0, earlier)

    def noise(self) -> Tensor:
        return fresh_noise(self.seed, self.step * LANGEVIN_REPEATS + self.stage, self.x)


Sampler = Callable[[Walk, Estimate], Walk]


def euler(walk: Walk, estimate: Estimate) -> Walk:
    """Euler's method on the probability-flow ODE, in the variables that make its paths straightest.

    With u = σ / (α + σ) and y = x / (α + σ), every schedule has dy/du = noise − clean.
    """
    return walk.moved(estimate.at(walk.target))


def heun(walk: Walk, estimate: Estimate) -> Walk:
    """Heun's method: an Euler step, then a second look that corrects it to the mean slope."""
    if (first := walk.earlier) is None:
        return walk.moved(estimate.at(walk.target), earlier=estimate)
    before, here = walk.path.levels[walk.step - 1], walk.level
    scale = here.alpha + here.sigma
    du = here.sigma / scale - before.sigma / (before.alpha + before.sigma)
    bend = (estimate.noise - estimate.clean) - (first.noise - first.clean)
    return replace(walk, x=walk.x + scale * du / 2 * bend, earlier=None)


def dpmpp_2m(walk: Walk, estimate: Estimate) -> Walk:
    """DPM-Solver++(2M) (Lu et al., 2022): extrapolates the clean estimate in log(α / σ)."""
    return walk.moved(_second_order(walk, estimate, estimate.at(walk.target), 1), earlier=estimate)


def dpmpp_2m_sde(walk: Walk, estimate: Estimate) -> Walk:
    """SDE-DPM-Solver++(2M) (Lu et al., 2022), whose first-order part is the ancestral step."""
    x = _ancestral(walk, estimate.clean, wide=False)
    return walk.moved(_second_order(walk, estimate, x, 2), earlier=estimate)


def ddim(walk: Walk, estimate: Estimate) -> Walk:
    """DDIM (Song et al., 2021). It is `euler` unless the checkpoint bounds the clean estimate."""
    return euler(walk, Estimate(_bounded(walk, estimate), estimate.noise))


def ddpm(walk: Walk, estimate: Estimate) -> Walk:
    """Ancestral sampling (Ho et al., 2020): a draw from q(x' | x, clean)."""
    return walk.moved(_ancestral(walk, _bounded(walk, estimate), walk.path.wide))


def euler_maruyama(walk: Walk, estimate: Estimate) -> Walk:
    """The reverse SDE (Song et al., 2021): the ODE's drift, a further g²·score / 2, and g·dW."""
    σ, σ2 = walk.level.sigma, walk.target.sigma
    # g²·dt to first order. This form stays finite at pure noise and is zero for the last step.
    variance = _forward_step(walk)[1] * (σ2 / σ) ** 2
    drifted = estimate.at(walk.target) - variance / (2 * σ) * estimate.noise
    return walk.moved(drifted + math.sqrt(variance) * walk.noise())


def langevin(walk: Walk, estimate: Estimate) -> Walk:
    """Annealed Langevin dynamics (Song and Ermon, 2019): x += (a/2)·score + √a·z at each level.

    The plain rule leaves more noise than the level has, which a network takes for texture. So, as
    in consistent annealing (Jolicoeur-Martineau et al., 2021), z only tops the noise up to the
    level's, which is √a to first order, and a level's last move lands on the next level.
    """
    last = walk.stage + 1 == LANGEVIN_REPEATS
    goal = walk.target if last else walk.level
    left = min((1 - LANGEVIN_RATE / 2) * walk.level.sigma, goal.sigma)  # noise after the drift
    x = estimate.at(replace(goal, sigma=left)) + math.sqrt(goal.sigma**2 - left**2) * walk.noise()
    return walk.moved(x) if last else replace(walk, x=x, stage=walk.stage + 1)


SAMPLERS: dict[str, Sampler] = {
    sampler.__name__: sampler
    for sampler in (euler, heun, dpmpp_2m, dpmpp_2m_sde, ddim, ddpm, euler_maruyama, langevin)
}


def _second_order(walk: Walk, estimate: Estimate, x: Tensor, rate: int) -> Tensor:
    """Corrects the first-order step `x`. Old noise decays as exp(−rate·h): 1 ODE, 2 SDE."""
    here, target = walk.level, walk.target
    if walk.earlier is None or target.sigma == 0:
        return x
    h = _log_snr(target) - _log_snr(here)
    h_before = _log_snr(here) - _log_snr(walk.path.levels[walk.step - 1])
    weight = -target.alpha * math.expm1(-rate * h) * h / (2 * h_before) if h_before else 0
    return x + weight * (estimate.clean - walk.earlier.clean)


def _ancestral(walk: Walk, clean: Tensor, wide: bool) -> Tensor:
    σ, α2, σ2 = walk.level.sigma, walk.target.alpha, walk.target.sigma
    decay, added = _forward_step(walk)
    mean = decay * (σ2 / σ) ** 2 * walk.x + α2 * added / σ**2 * clean
    variance = added if wide and σ2 > 0 else added * (σ2 / σ) ** 2
    return mean + math.sqrt(variance) * walk.noise()


def _forward_step(walk: Walk) -> tuple[float, float]:
    """How the forward process gets here from the target: x = decay·x' + √added·z."""
    decay = walk.level.alpha / walk.target.alpha if walk.level.alpha else 0.0
    return decay, max(walk.level.sigma**2 - (decay * walk.target.sigma) ** 2, 0.0)


def _bounded(walk: Walk, estimate: Estimate) -> Tensor:
    bound = walk.path.clip
    return estimate.clean if bound is None else estimate.clean.clamp(-bound, bound)


def _log_snr(level: Level) -> float:
    return math.log(level.alpha / level.sigma) if level.alpha else -math.inf
