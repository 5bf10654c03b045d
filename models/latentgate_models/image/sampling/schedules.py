"""Schedules: the levels that a sampler visits, from the noisiest to a clean image."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentgate_models.contract import LoadError
from latentgate_models.image.sampling.prediction import NOISE_FREE, NoiseLevel, PredictionType
from latentgate_models.image.sampling.scheduler_config import (
    BETAS,
    DIFFUSION_OPTIONS,
    FLOW_OPTIONS,
    Config,
    read_options,
)

Shift = Callable[[int, int], float]  # (image tokens, steps) -> S

PREDICTION_TYPES: dict[str, PredictionType] = {
    "epsilon": "noise",
    "v_prediction": "v",
    "sample": "denoised",
}
# The sampler that stands in for each of diffusers' variance-preserving schedulers.
SAMPLER_OF = {
    "DDPMScheduler": "ddpm",
    "EulerAncestralDiscreteScheduler": "ddpm",
    "DDIMScheduler": "ddim",
    "EulerDiscreteScheduler": "euler",
    "HeunDiscreteScheduler": "heun",
    "DPMSolverMultistepScheduler": "dpmpp_2m",
    "DPMSolverSinglestepScheduler": "dpmpp_2m",
    "DEISMultistepScheduler": "dpmpp_2m",
    "LMSDiscreteScheduler": "dpmpp_2m",
    "PNDMScheduler": "dpmpp_2m",
    "UniPCMultistepScheduler": "dpmpp_2m",
}
FLOW_SAMPLER_OF = {
    "FlowMatchEulerDiscreteScheduler": "euler",
    "FlowMatchHeunDiscreteScheduler": "heun",
}


@dataclass(frozen=True)
class Timesteps:
    """One image's noise levels, and the choices that its checkpoint makes for samplers."""

    levels: tuple[NoiseLevel, ...]  # one more than there are steps
    init_noise_sigma: float = 1.0  # standard deviation of x at the first level
    clip_sample_range: float | None = None  # DDPM and DDIM bound the denoised image by this
    large_variance: bool = False  # DDPM adds the forward step's variance, not the posterior's


@dataclass(frozen=True)
class Flow:
    """Rectified flow: α = 1 − t and σ = t."""

    shift: Shift = lambda tokens, steps: 1.0
    last: float | None = None  # the last t before shifting, or None for 1 / steps
    prediction_type: PredictionType = "velocity"
    sampler: str = "euler"

    def timesteps(self, steps: int, sampler: str, shift: float = 1.0) -> Timesteps:
        t = shifted(np.linspace(1, self.last or 1 / steps, steps), shift)
        return Timesteps((*(NoiseLevel(1 - s, s, 1000 * s) for s in t.tolist()), NOISE_FREE))


@dataclass(frozen=True)
class VariancePreserving:
    """DDPM's chain, α² + σ² = 1. Each sampler visits the times that diffusers' scheduler does."""

    ratios: NDArray[np.float64]  # σ / α at each training time
    config: Config = field(default_factory=dict)
    prediction_type: PredictionType = "noise"
    sampler: str = "ddpm"

    def timesteps(self, steps: int, sampler: str) -> Timesteps:
        config, table = self.config, np.arange(len(self.ratios))
        sampler = sampler.removesuffix("_sde")
        if sampler == "ddpm" and config.get("_class_name") == "EulerAncestralDiscreteScheduler":
            # It takes DDPM's step between Euler's levels.
            config = {**config, "use_karras_sigmas": False, "variance_type": None}
            sampler = "euler"
        ancestors = sampler in ("ddpm", "ddim")
        spacing = config.get("timestep_spacing", "leading" if ancestors else "linspace")
        times = self._times(steps, spacing, sampler)
        ratios = np.interp(times, table, self.ratios)
        if config.get("use_karras_sigmas") and not ancestors:
            ends = self.ratios[[-1, 0]] if sampler == "dpmpp_2m" else ratios[[0, -1]]
            ratios = np.linspace(ends[0] ** (1 / 7), ends[1] ** (1 / 7), steps) ** 7
            times = np.interp(np.log(ratios), np.log(self.ratios), table)
            times = times.round() if sampler == "dpmpp_2m" else times
        levels = list(map(_preserving, ratios.tolist(), times.tolist()))
        short = sampler == "ddim" and not config.get("set_alpha_to_one", True)
        return Timesteps(
            (*levels, _preserving(float(self.ratios[0]), 0) if short else NOISE_FREE),
            init_noise_sigma=levels[0].sigma
            if sampler in ("euler", "heun") and spacing != "leading"
            else 1,
            clip_sample_range=config.get("clip_sample_range", 1.0)
            if config.get("clip_sample")
            else None,
            large_variance=config.get("variance_type") == "fixed_large",
        )

    def _times(self, steps: int, spacing: str, sampler: str) -> NDArray[np.float64]:
        total = len(self.ratios)
        if spacing == "trailing":
            return np.linspace(total, 0, steps, endpoint=False).round() - 1
        # DPM-Solver's grid has one more point, which the clean image takes.
        points = min(steps + (sampler == "dpmpp_2m"), total)
        if spacing == "leading":
            times = np.arange(points) * (total // points) + self.config.get("steps_offset", 0)
        else:
            times = np.linspace(0, total - 1, points)
        times = np.minimum(times[::-1][:steps], total - 1.0)
        return times if sampler in ("euler", "heun") else times.round()


@dataclass(frozen=True)
class VarianceExploding:
    """α = 1, and σ falls geometrically. The network is told σ."""

    sigma_min: float
    sigma_max: float
    prediction_type: PredictionType = "score"
    sampler: str = "euler_maruyama"

    def timesteps(self, steps: int, sampler: str) -> Timesteps:
        sigmas = np.geomspace(self.sigma_max, self.sigma_min, steps).tolist()
        return Timesteps(
            (*(NoiseLevel(1.0, σ, σ) for σ in sigmas), NOISE_FREE), init_noise_sigma=self.sigma_max
        )


Schedule = Flow | VariancePreserving | VarianceExploding


def shifted(t: Any, shift: float) -> Any:
    """Moves times towards pure noise (t = 1), where a larger image needs more of its steps."""
    return shift * t / (1 + (shift - 1) * t)


def shift_by_length(config: Config) -> Shift:
    """FLUX.1's rule: log S grows linearly with the number of image tokens."""
    low, high = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    base, top = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    return lambda tokens, steps: math.exp(base + (top - base) * (tokens - low) / (high - low))


def read_flow(config: Config, native_tokens: int) -> Flow:
    options = read_options(config, FLOW_SAMPLER_OF, FLOW_OPTIONS)
    sampler = FLOW_SAMPLER_OF[config["_class_name"]]
    if options.get("use_dynamic_shifting"):
        return Flow(shift_by_length(options), last=0.001, sampler=sampler)
    fixed = options["shift"]
    return Flow(
        # Above the size it was trained at, S grows with the side of the image.
        lambda tokens, steps: fixed * max(1, math.sqrt(tokens / native_tokens)),
        last=shifted(0.001, fixed),
        sampler=sampler,
    )


def read_diffusion(config: Config) -> VariancePreserving:
    from diffusers import DDPMScheduler  # it knows every published table of betas

    options, name = read_options(config, SAMPLER_OF, DIFFUSION_OPTIONS), config["_class_name"]
    sampler = SAMPLER_OF[name]
    if options.get("algorithm_type") == "sde-dpmsolver++":
        sampler = "dpmpp_2m_sde"
    if sampler == "heun" and options["clip_sample"]:
        raise LoadError(f"the option clip_sample of {name} is not supported")
    betas = {key: value for key, value in {**config, **options}.items() if key in BETAS}
    alphas = DDPMScheduler(**betas).alphas_cumprod
    signal = alphas.double().numpy().clip(min=2.0**-24)  # zero SNR has no finite σ/α
    # The file's other keys stay, for a request that picks the sampler that they belong to.
    config = {**config, "clip_sample": options.get("clip_sample", False)}
    prediction_type = PREDICTION_TYPES[options["prediction_type"]]
    return VariancePreserving(np.sqrt(1 / signal - 1), config, prediction_type, sampler)


def _preserving(ratio: float, time: float) -> NoiseLevel:
    alpha = 1 / math.hypot(1, ratio)
    return NoiseLevel(alpha, ratio * alpha, time)
