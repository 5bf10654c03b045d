"""Samplers against closed forms."""

import math

import numpy as np
import pytest
import torch

from latentgate_models.image.sampling.noise import seeded
from latentgate_models.image.sampling.prediction import NoiseLevel, Prediction
from latentgate_models.image.sampling.samplers import SAMPLERS, SamplerState
from latentgate_models.image.sampling.schedules import (
    OWN,
    Flow,
    Timesteps,
    VarianceExploding,
    read_diffusion,
)

OURS = [name for name in SAMPLERS if name != OWN]
WEIGHTS, MEANS, STDS = torch.tensor([[0.3, 0.7], [-1.0, 0.8], [0.2, 0.3]]).double()
SCHEDULES = {
    "flow": Flow(),
    "preserving": read_diffusion({"_class_name": "EulerDiscreteScheduler"}),
    "exploding": VarianceExploding(0.01, 80),
}
# α and σ as smooth functions of time, for measuring convergence.
CURVES = {
    "flow": lambda t: (1 - t, t),
    "preserving": lambda t: (math.cos(t * math.pi / 2), math.sin(t * math.pi / 2)),
    "exploding": lambda t: (1.0, 0.01 * 2000**t),
}


def components(level):
    return torch.distributions.Normal(
        level.alpha * MEANS, ((level.alpha * STDS) ** 2 + level.sigma**2).sqrt()
    )


def exact_output(prediction_type, x, level):
    """What a perfect network of this kind says about a Gaussian mixture."""
    α, σ, parts = level.alpha, level.sigma, components(level)
    shares = (WEIGHTS.log() + parts.log_prob(x[:, None])).softmax(1)
    pull = (x[:, None] - parts.mean) / parts.variance
    denoised, noise = (shares * (MEANS + α * STDS**2 * pull)).sum(1), σ * (shares * pull).sum(1)
    outputs = {"noise": noise, "score": -noise / σ, "denoised": denoised}
    return (outputs | {"v": α * noise - σ * denoised, "velocity": noise - denoised})[
        prediction_type
    ]


def sample(sampler, timesteps, x, prediction_type):
    state = SamplerState(x, timesteps, seeded(1))
    while state.step < state.steps:
        output = exact_output(prediction_type, state.x, state.level)
        state = SAMPLERS[sampler](
            state, Prediction.of(prediction_type, output, state.x, state.level)
        )
    return state.x


def start(timesteps, count):
    """Evenly spread quantiles, so that ODE solvers show no sampling error."""
    return timesteps.init_noise_sigma * torch.special.ndtri(
        (torch.arange(count).double() + 0.5) / count
    )


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("sampler", [each for each in OURS if each != "lcm"])  # it needs training
def test_recovers_a_gaussian_mixture(sampler, name):
    schedule = SCHEDULES[name]
    timesteps = schedule.timesteps(200, sampler)
    x = sample(sampler, timesteps, start(timesteps, 3000), schedule.prediction_type)
    mean = (WEIGHTS * MEANS).sum().item()
    variance = (WEIGHTS * (STDS**2 + MEANS**2)).sum().item() - mean**2
    assert x.mean().item() == pytest.approx(mean, abs=0.05)
    assert x.var().item() == pytest.approx(variance, rel=0.07)
    modes = x[x < -0.3], x[x >= -0.3]
    assert [len(mode) / len(x) for mode in modes] == pytest.approx(WEIGHTS.tolist(), abs=0.03)
    assert [mode.mean().item() for mode in modes] == pytest.approx(MEANS.tolist(), abs=0.03)
    assert [mode.std().item() for mode in modes] == pytest.approx(STDS.tolist(), rel=0.1)


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize(
    ("sampler", "order"), [("euler", 1), ("ddim", 1), ("heun", 2), ("dpmpp_2m", 2)]
)
def test_order_of_convergence(sampler, order, name):
    """In one dimension the exact flow keeps each point's quantile."""

    def quantile(x, level):
        return (WEIGHTS * components(level).cdf(x[:, None])).sum(1)

    def error(steps):
        levels = tuple(NoiseLevel(*CURVES[name](t), t) for t in np.linspace(0.9, 0.1, steps + 1))
        x = start(Timesteps(levels, levels[0].sigma), 50)
        end = sample(sampler, Timesteps(levels), x, "noise")
        return (quantile(end, levels[-1]) - quantile(x, levels[0])).abs().mean().item()

    assert math.log2(error(80) / error(160)) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("sampler", OURS)
def test_every_kind_of_prediction_gives_the_same_sample(sampler, name):
    levels = (
        SCHEDULES[name].timesteps(8, sampler).levels[1:]
    )  # pure noise says nothing of the image
    x = start(Timesteps(levels), 20)
    first, *rest = (
        sample(sampler, Timesteps(levels), x, prediction_type)
        for prediction_type in ("noise", "score", "v", "velocity", "denoised")
    )
    for other in rest:
        torch.testing.assert_close(other, first)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("sampler", OURS)
@pytest.mark.parametrize("steps", [1, 2, 3, 1000])
def test_the_fewest_and_the_most_steps_end_among_the_data(sampler, name, steps):
    timesteps = SCHEDULES[name].timesteps(steps, sampler)
    x = sample(sampler, timesteps, start(timesteps, 3), SCHEDULES[name].prediction_type)
    assert len(timesteps.levels) == steps + 1
    assert x.abs().max() < 3


@pytest.mark.parametrize("sampler", OURS)
@pytest.mark.parametrize("shift", [0.01, 0.1, 0.2, 0.3, 100])
def test_any_shift_starts_at_pure_noise_and_ends_among_the_data(sampler, shift):
    timesteps = Flow().timesteps(4, sampler, shift=shift)
    assert sample(sampler, timesteps, start(timesteps, 3), "velocity").abs().max() < 3
    assert timesteps.levels[0].alpha == 0
