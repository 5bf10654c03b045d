"""Schedules: the levels that a sampler visits, from the noisiest to a clean image."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentgate_models.contract import LoadError, RequestError
from latentgate_models.image.sampling.diffusers_scheduler import input_scale
from latentgate_models.image.sampling.prediction import NOISE_FREE, NoiseLevel, PredictionType
from latentgate_models.image.sampling.scheduler_config import (
    BETAS,
    DIFFUSION_OPTIONS,
    FLOW_OPTIONS,
    Config,
    build_scheduler,
    read_options,
)

Shift = Callable[[int, int], float]  # (image tokens, steps) -> S

PREDICTION_TYPES: dict[str, PredictionType] = {
    "epsilon": "noise",
    "v_prediction": "v",
    "sample": "denoised",
}
OWN = "scheduler"  # the sampler that runs the checkpoint's own scheduler
LCM_LEVELS = 50  # those that latent consistency models are distilled on
# The sampler that equals each of these variance-preserving schedulers.
SAMPLER_OF = {
    "DDPMScheduler": "ddpm",
    "EulerAncestralDiscreteScheduler": "euler_a",
    "DDIMScheduler": "ddim",
    "EulerDiscreteScheduler": "euler",
    "DPMSolverMultistepScheduler": "dpmpp_2m",
    "LCMScheduler": "lcm",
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
    scheduler: Any = None  # diffusers', with these timesteps set, for the sampler that runs it
    skipped: int = 0  # levels before the first, which an edit leaves out
    extra: int = 0  # levels that such a scheduler visits beyond one for each step

    def skip(self, steps: int) -> "Timesteps":
        order = self.scheduler.order if self.scheduler else 1
        levels, extra = self.levels[steps * order :], self.extra - steps * (order - 1)
        return replace(self, levels=levels, skipped=steps * order, extra=extra)


@dataclass(frozen=True)
class Flow:
    """Rectified flow: α = 1 − t and σ = t."""

    shift: Shift = lambda tokens, steps: 1.0
    last: float | None = None  # the last t before shifting, or None for 1 / steps
    prediction_type: PredictionType = "velocity"
    sampler: str = "euler"
    terminal: float | None = None  # the shifted times are stretched to end here
    karras: bool = False

    def timesteps(
        self, steps: int, sampler: str, karras: bool = False, shift: float = 1.0
    ) -> Timesteps:
        t = shifted(np.linspace(1, self.last or 1 / steps, steps), shift)
        if self.terminal and steps > 1:
            t = 1 - (1 - t) * (1 - self.terminal) / (1 - t[-1])
        if karras or self.karras:
            t = karras_sigmas(t[0], t[-1], steps)
        return Timesteps((*(NoiseLevel(1 - s, s, 1000 * s) for s in t.tolist()), NOISE_FREE))


@dataclass(frozen=True)
class VariancePreserving:
    """DDPM's chain, α² + σ² = 1. Each sampler visits the times that diffusers' scheduler does."""

    ratios: NDArray[np.float64]  # σ / α at each training time
    config: Config = field(default_factory=dict)
    prediction_type: PredictionType = "noise"
    sampler: str = "ddpm"

    def scheduler(self, **options: Any) -> Any:
        return build_scheduler({**self.config, **options})

    def timesteps(self, steps: int, sampler: str, karras: bool = False) -> Timesteps:
        if sampler == OWN:
            return self._own_timesteps(steps, karras)
        config, table = self.config, np.arange(len(self.ratios))
        if sampler in ("euler", "heun", "dpmpp_2m", "dpmpp_2m_sde"):
            karras = karras or config.get("use_karras_sigmas", False)
        sampler = sampler.removesuffix("_sde").removesuffix("_a")  # they add noise, on one grid
        ancestors = sampler in ("ddpm", "ddim")
        spacing = config.get("timestep_spacing", "leading" if ancestors else "linspace")
        times = self._times(steps, spacing, sampler)
        ratios = np.interp(times, table, self.ratios)
        if karras:
            ends = self.ratios[[-1, 0]] if sampler == "dpmpp_2m" else ratios[[0, -1]]
            ratios = karras_sigmas(ends[0], ends[1], steps)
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

    def _own_timesteps(self, steps: int, karras: bool) -> Timesteps:
        scheduler = self.scheduler(**{"use_karras_sigmas": True} if karras else {})
        try:
            scheduler.set_timesteps(steps)
            times = scheduler.timesteps.tolist()
        except (ValueError, IndexError):
            times = []
        if len(times) < steps or max(times) >= len(self.ratios):
            name = type(scheduler).__name__
            message = f"This model's {name} cannot take {steps} steps. Change them, or the sampler."
            raise RequestError(message, "num_inference_steps")
        ratios = np.interp(times, np.arange(len(self.ratios)), self.ratios).tolist()
        return Timesteps(
            (*map(_preserving, ratios, times), NOISE_FREE),
            float(scheduler.init_noise_sigma) * input_scale(scheduler, scheduler.timesteps[0]),
            scheduler=scheduler,
            extra=len(times) - steps,
        )

    def _times(self, steps: int, spacing: str, sampler: str) -> NDArray[np.float64]:
        total = len(self.ratios)
        if sampler == "lcm":
            levels = LCM_LEVELS if steps <= LCM_LEVELS <= total else total
            places = np.floor(np.linspace(0, levels, steps, endpoint=False))
            return (levels - places) * (total // levels) - 1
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

    def timesteps(self, steps: int, sampler: str, karras: bool = False) -> Timesteps:
        spaced: Any = karras_sigmas if karras else np.geomspace
        sigmas = spaced(self.sigma_max, self.sigma_min, steps).tolist()
        return Timesteps(
            (*(NoiseLevel(1.0, σ, σ) for σ in sigmas), NOISE_FREE), init_noise_sigma=self.sigma_max
        )


Schedule = Flow | VariancePreserving | VarianceExploding


def karras_sigmas(first: float, last: float, steps: int) -> NDArray[np.float64]:
    """Evenly spaced in σ^(1/7) (Karras et al., 2022)."""
    return np.linspace(first ** (1 / 7), last ** (1 / 7), steps) ** 7


def shifted(t: Any, shift: float) -> Any:
    """Moves times towards pure noise (t = 1), where a larger image needs more of its steps."""
    return shift * t / (shift * t + (1 - t))  # in this form, no rounding takes a time beyond 1


def shift_by_length(config: Config) -> Shift:
    """FLUX.1's rule: log S grows linearly with the number of image tokens."""
    low, high = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    base, top = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    return lambda tokens, steps: math.exp(base + (top - base) * (tokens - low) / (high - low))


def read_flow(config: Config, native_tokens: float = math.inf) -> Flow:
    options = read_options(config, FLOW_SAMPLER_OF, FLOW_OPTIONS)
    flow = Flow(
        sampler=FLOW_SAMPLER_OF[config["_class_name"]],
        terminal=options.get("shift_terminal"),
        karras=options.get("use_karras_sigmas", False),
    )
    if options.get("use_dynamic_shifting"):
        return replace(flow, shift=shift_by_length(options), last=0.001)
    fixed = options["shift"]
    return replace(
        flow,
        # Above the size it was trained at, S grows with the side of the image.
        shift=lambda tokens, steps: fixed * max(1, math.sqrt(tokens / native_tokens)),
        last=shifted(0.001, fixed),
    )


def read_diffusion(config: Config) -> VariancePreserving:
    from diffusers import DDPMScheduler  # it knows every published table of betas

    options, sampler = _read_sampler(config)
    betas = {key: value for key, value in {**config, **options}.items() if key in BETAS}
    alphas = DDPMScheduler(**betas).alphas_cumprod
    signal = alphas.double().numpy().clip(min=2.0**-24)  # zero SNR has no finite σ/α
    # The file's other keys stay, for a request that picks the sampler that they belong to.
    config = {**config, "clip_sample": options.get("clip_sample", False)}
    prediction_type = PREDICTION_TYPES[options["prediction_type"]]
    return VariancePreserving(np.sqrt(1 / signal - 1), config, prediction_type, sampler)


def _read_sampler(config: Config) -> tuple[Config, str]:
    """The scheduler's options, and the sampler that gives its results."""
    try:
        options = read_options(config, SAMPLER_OF, DIFFUSION_OPTIONS)
    except LoadError:
        scheduler = build_scheduler(config)
        options = scheduler.config
        if (  # its timesteps must index DDPM's chain, and it must take one output for each
            not hasattr(scheduler, "alphas_cumprod")
            or options.get("prediction_type") not in PREDICTION_TYPES
            or options.get("use_flow_sigmas")
            or options.get("timestep_type") == "continuous"
            or str(options.get("variance_type")).startswith("learned")
        ):
            raise
        return options, OWN
    if options.get("algorithm_type") == "sde-dpmsolver++":
        return options, "dpmpp_2m_sde"
    return options, SAMPLER_OF[config["_class_name"]]


def _preserving(ratio: float, time: float) -> NoiseLevel:
    alpha = 1 / math.hypot(1, ratio)
    return NoiseLevel(alpha, ratio * alpha, time)
