"""Checks a request against a model, and fills in what it leaves to the checkpoint."""

from dataclasses import dataclass

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest, Schedule, Size
from latentgate_models.image.families import Family
from latentgate_models.image.sampling.samplers import SAMPLERS
from latentgate_models.image.sampling.schedules import OWN, Flow, Timesteps, VariancePreserving

STRENGTH = 0.75  # of an edit without a mask; with one, the masked area starts from pure noise
ONE_STEP_EDIT = 4  # steps of an edit on a model that draws in one: those it was trained on


@dataclass(frozen=True)
class Settings:
    """Everything that was open in a request. The names are the API's."""

    size: Size
    num_inference_steps: int
    guidance_scale: float
    sampler: str
    schedule: Schedule | None
    flow_shift: float | None
    strength: float | None

    def timesteps(self, family: Family) -> Timesteps:
        schedule, steps = family.schedule, self.num_inference_steps
        karras = self.schedule == "karras"
        if isinstance(schedule, Flow):
            timesteps = schedule.timesteps(steps, self.sampler, karras, self.flow_shift or 1.0)
        else:
            timesteps = schedule.timesteps(steps, self.sampler, karras)
        if self.strength is None:
            return timesteps
        most = steps - (self.strength < 1)  # the first level has no trace of the image
        return timesteps.skip(steps - max(1, min(round(steps * self.strength), most)))


def resolve_settings(request: ImageRequest, family: Family, size: Size) -> Settings:
    defaults, schedule = family.defaults, family.schedule
    strength = _strength(request, family)
    steps = request.num_inference_steps or defaults.num_inference_steps
    if steps == 1 and strength is not None and strength < 1:
        if request.num_inference_steps:
            message = "A single step starts from pure noise, not from the image. Ask for 2 or more."
            raise RequestError(message, "num_inference_steps")
        steps = ONE_STEP_EDIT
    if isinstance(schedule, VariancePreserving) and steps > len(schedule.ratios):
        message = f"This model has {len(schedule.ratios)} noise levels. Ask for no more steps."
        raise RequestError(message, "num_inference_steps")

    scale = defaults.guidance_scale if request.guidance_scale is None else request.guidance_scale
    if family.guidance == "none" and scale > 1:
        raise RequestError("This model takes no guidance. Omit guidance_scale.", "guidance_scale")
    if family.guidance != "classifier-free" and request.negative_prompt:
        raise RequestError(
            "This model has no classifier-free guidance to use negative_prompt. Omit it.",
            "negative_prompt",
        )
    if request.negative_prompt and request.guidance_scale is None and not family.guides(scale):
        raise RequestError(
            "This model runs without guidance by default, so negative_prompt would have no effect. "
            f"Omit it, or set guidance_scale above {family.unguided_scale:g}.",
            "negative_prompt",
        )

    shift = request.flow_shift
    if isinstance(schedule, Flow):
        shift = shift or schedule.shift(family.tokens(size), steps)
    elif shift is not None:
        raise RequestError("This is not a flow-matching model. Omit flow_shift.", "flow_shift")

    return Settings(
        size, steps, scale, _sampler(request, family), request.schedule, shift, strength
    )


def _sampler(request: ImageRequest, family: Family) -> str:
    schedule = family.schedule
    if (sampler := request.sampler or family.defaults.sampler or schedule.sampler) not in SAMPLERS:
        raise RequestError(f"No such sampler. Choose from {', '.join(SAMPLERS)}.", "sampler")
    if sampler != OWN:
        return sampler
    if not isinstance(schedule, VariancePreserving):
        message = f"This model's scheduler is the sampler {schedule.sampler}. Ask for that."
        raise RequestError(message, "sampler")
    if request.schedule and "use_karras_sigmas" not in schedule.scheduler().config:
        if request.sampler:
            message = "This model's scheduler has no Karras schedule. Choose another sampler."
            raise RequestError(message, "schedule")
        return "dpmpp_2m"
    return sampler


def _strength(request: ImageRequest, family: Family) -> float | None:
    if request.image is None or request.strength is not None:
        return request.strength
    if request.mask is not None:
        return 1.0
    return None if family.references[-1] else STRENGTH
