"""Checks a request against a model, and fills in what it leaves to the checkpoint."""

from dataclasses import dataclass, replace

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest
from latentgate_models.image.families import Family
from latentgate_models.image.samplers import SAMPLERS
from latentgate_models.image.schedules import Flow, Path, VariancePreserving
from latentgate_models.image.sizes import Size

STRENGTH = 0.75  # of an edit without a mask; with one, the masked area starts from pure noise


@dataclass(frozen=True)
class Settings:
    """Everything that was open in a request. The names are the API's."""

    size: Size
    num_inference_steps: int
    guidance_scale: float
    sampler: str
    flow_shift: float | None
    strength: float | None

    def path(self, family: Family) -> Path:
        schedule, steps = family.schedule, self.num_inference_steps
        if isinstance(schedule, Flow):
            path = schedule.path(steps, self.sampler, self.flow_shift or 1.0)
        else:
            path = schedule.path(steps, self.sampler)
        if self.strength is None:
            return path
        return replace(path, levels=path.levels[steps - max(1, round(steps * self.strength)) :])


def settle(request: ImageRequest, family: Family, upload: Size | None) -> Settings:
    defaults, schedule = family.defaults, family.schedule
    if request.size is None and upload is not None:
        size = family.sizes.check(upload, "the upload's size")
    else:
        size = family.sizes.check(request.size or family.sizes.native)

    steps = request.num_inference_steps or defaults.num_inference_steps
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

    shift = request.flow_shift
    if isinstance(schedule, Flow):
        shift = shift or schedule.shift(family.tokens(size), steps)
    elif shift is not None:
        raise RequestError("This is not a flow-matching model. Omit flow_shift.", "flow_shift")

    strength = request.strength
    if strength is None and upload is not None:
        strength = STRENGTH if request.mask is None else 1.0

    if (sampler := request.sampler or defaults.sampler or schedule.sampler) not in SAMPLERS:
        raise RequestError(f"No such sampler. Choose from {', '.join(SAMPLERS)}.", "sampler")
    return Settings(size, steps, scale, sampler, shift, strength)
