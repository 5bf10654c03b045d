"""From a request to the arguments of a pipeline. Those that it leaves out keep their defaults."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from latentgate_models.contract import LoadError, RequestError
from latentgate_models.contract.image import ImageRequest
from latentgate_models.contract.image_limits import MAX_PIXELS
from latentgate_models.image.families.text_encoder import TruncatedPrompt
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.uploads import over_white, read_upload

# What pipelines call their guidance scale. The first that has a default is the one in use.
GUIDANCE = "guidance_scale", "true_cfg_scale", "distilled_guidance_scale", "prior_guidance_scale"
# Fields that only our own sampling loop can honour.
UNUSED = "mask", "sampler", "schedule", "flow_shift", "clip_guidance_scale"


@dataclass(frozen=True)
class Call:
    arguments: dict[str, Any]
    settings: dict[str, Any]  # the same, under the API's names
    prompt: TruncatedPrompt
    negative_prompt: TruncatedPrompt | None


class Arguments:
    def __init__(self, kind: Any, configured: Mapping[str, Any], tokenizer: Any = None) -> None:
        """`configured` are the operator's defaults. `tokenizer` measures prompts."""
        self._name, self._configured, self._tokenizer = kind.__name__, configured, tokenizer
        parameters = inspect.signature(kind.__call__).parameters
        self._defaults = {name: each.default for name, each in parameters.items()}
        scales = [name for name in GUIDANCE if name in parameters]
        scales.sort(key=lambda name: self._defaults[name] is None)
        self._renamed = {"guidance_scale": scales[0]} if scales else {}
        for name in configured:
            if self._renamed.get(name, name) not in parameters:
                raise LoadError(f"generation config: {self._name} takes no {name}")

    def of(self, request: ImageRequest) -> Call:
        for param in UNUSED:
            if getattr(request, param):
                raise self._unused(param)
        prompt = self._truncate(request, request.prompt, "prompt")
        negative = None
        if request.negative_prompt:
            negative = self._truncate(request, request.negative_prompt, "negative_prompt")
        given = {
            "prompt": prompt.kept if "prompt" in self._defaults else None,
            "negative_prompt": negative and negative.kept,
            "num_inference_steps": request.num_inference_steps,
            "guidance_scale": request.guidance_scale,
            "strength": request.strength,
        }
        if request.size:
            given["width"], given["height"] = Sizes(request.size, multiple=1).check(request.size)
        settings = {name: value for name, value in given.items() if value is not None}
        named = {**self._configured, **settings}
        arguments = {self._renamed.get(name, name): value for name, value in named.items()}
        if images := [*map(_reference, request.uploads)]:
            arguments["image"] = images if len(images) > 1 else images[0]
        for name in arguments.keys() - self._defaults.keys():
            raise self._unused("size" if name in ("width", "height") else name)
        if negative and arguments.get("true_cfg_scale", self._defaults.get("true_cfg_scale")) == 1:
            raise self._unused("negative_prompt")
        return Call(arguments, settings, prompt, negative)

    def _truncate(self, request: ImageRequest, text: str, param: str) -> TruncatedPrompt:
        if (tokenizer := self._tokenizer) is None:
            return TruncatedPrompt(0, 0, text)
        limit = {**self._defaults, **self._configured}.get("max_sequence_length")
        special = tokenizer.num_special_tokens_to_add()
        prompt = TruncatedPrompt.of(tokenizer, text, limit or tokenizer.model_max_length, special)
        return prompt.checked(request.truncate_prompt, param)

    def _unused(self, param: str) -> RequestError:
        message = f"This model runs through diffusers' {self._name}, with no {param}. Omit it."
        return RequestError(message, param)


def _reference(upload: bytes) -> Image.Image:
    """No larger than an image that may be drawn, since a pipeline may take its size."""
    image = over_white(read_upload(upload, "image"))
    scale = math.sqrt(MAX_PIXELS / math.prod(image.size))
    image.thumbnail((image.width * scale, image.height * scale), Image.Resampling.LANCZOS)
    return image
