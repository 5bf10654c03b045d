"""Prepares a job for the engine: checks it, and encodes its prompts and its upload."""

import json
import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from msgspec import to_builtins
from torch import Tensor

from latentgate_models.byte_cache import ByteCache
from latentgate_models.contract import Done, Event, Job, RequestError
from latentgate_models.contract.image import ImageRequest, Picture, Preview, Progress, format_size
from latentgate_models.contract.image_limits import check_limits
from latentgate_models.image.families.base import Condition, Family, Reference
from latentgate_models.image.families.text_encoder import TruncatedPrompt
from latentgate_models.image.io import files
from latentgate_models.image.io.edits import read_uploads
from latentgate_models.image.io.settings import Settings, resolve_settings
from latentgate_models.image.lora.adapters import Adapters, Selection
from latentgate_models.image.sampling.clip_guidance import ClipGuidance
from latentgate_models.image.sampling.inpainting import Edit
from latentgate_models.image.sampling.noise import image_seed
from latentgate_models.image.sampling.schedules import Timesteps

CACHE_BYTES = 256 << 20  # of encoded prompts, on the model's device
CACHED_PROMPTS = 128  # however small they are


@dataclass(frozen=True)
class PreparedRequest:
    """What all the images of one job share."""

    job: Job
    request: ImageRequest
    lora: Selection
    settings: Settings
    tokens: int  # of each image
    reference_tokens: int
    pixels: int  # that a pass attends to: an image's, its references' and a long prompt's
    timesteps: Timesteps
    prompt: TruncatedPrompt
    negative_prompt: TruncatedPrompt | None
    condition: Condition
    uncond: Condition | None  # of the second pass, where classifier-free guidance needs one
    target: Tensor | None  # of classifier guidance
    edit: Edit | None
    logged: frozenset[tuple[object, ...]]  # events that an earlier attempt wrote

    def seed(self, index: int) -> int:
        return image_seed(self.job.seed, index)

    def settings_json(self, index: int) -> str:
        """The body of a request that draws image `index` again."""
        fields = asdict(self.settings) | {
            "model": self.job.model,
            "prompt": self.prompt.kept,
            "negative_prompt": self.negative_prompt and self.negative_prompt.kept,
            "seed": self.seed(index),
            "size": format_size(self.settings.size),
            "clip_guidance_scale": self.request.clip_guidance_scale or None,
            "lora": to_builtins(self.request.lora) or None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})

    def picture(self, index: int, pixels: Tensor) -> Picture:
        data = files.write(
            self.edit.paste(pixels) if self.edit else pixels,
            self.request.output_format,
            self.request.output_compression,
            self.settings_json(index) if self.request.embed_settings else None,
        )
        return Picture(
            index,
            self.seed(index),
            self.settings.size,
            data,
            truncated=self.prompt.cut,
            truncated_negative=self.negative_prompt.cut if self.negative_prompt else None,
            input_tokens=self.prompt.input_tokens,
            output_tokens=self.tokens,
            reference_tokens=self.reference_tokens,
        )

    def done(self) -> Done:
        return Done(self.prompt.input_tokens, self.request.n * self.tokens)


def event_key(event: Event) -> tuple[object, ...]:
    """What makes two events of one job the same event."""
    match event:
        case Progress(index, number) | Preview(index, number):
            return type(event), index, number
        case Picture(index):
            return Picture, index
    return (type(event),)


def image_request(job: Job) -> ImageRequest:
    """The job's request, if it is for images and within the limits."""
    if not isinstance(job.request, ImageRequest):
        raise RequestError(
            f"{job.model} makes images: call /v1/images/generations, or choose a text model.",
            "model",
        )
    check_limits(job.request)
    return job.request


class InputProcessor:
    """Prepares requests, on another thread than the one that denoises."""

    def __init__(
        self, family: Family, clip_guidance: ClipGuidance | None, adapters: Adapters
    ) -> None:
        self._family, self._clip_guidance, self._adapters = family, clip_guidance, adapters
        self._prompts = ByteCache[Condition](CACHE_BYTES)
        self._lock = threading.Lock()  # a tokenizer's padding and truncation are shared state

    def process(self, job: Job, log: Sequence[Event]) -> PreparedRequest:
        request, family = image_request(job), self._family
        if request.clip_guidance_scale and self._clip_guidance is None:
            raise RequestError(
                "This model has no CLIP image tower. Omit clip_guidance_scale.",
                "clip_guidance_scale",
            )
        uploads = read_uploads(request, family)
        settings = resolve_settings(request, family, uploads.size)
        timesteps, references = settings.timesteps(family), uploads.references
        lora = self._adapters.selection(job.model, request.lora)
        with self._lock:
            self._adapters.encoders.select(lora)
            prompt = self._truncate(request, request.prompt, "prompt")
            negative = None
            if request.negative_prompt:
                negative = self._truncate(request, request.negative_prompt, "negative_prompt")
            condition, uncond = self._condition(job, lora, prompt.kept, references), None
            if family.guides(settings.guidance_scale):
                text = negative.kept if negative else None
                try:
                    uncond = self._condition(job, lora, text, references)
                except RequestError as error:
                    raise RequestError(str(error), "negative_prompt") from None
                condition, uncond = family.align(condition, uncond)
            if latents := family.reference_latents(references):
                condition, uncond = condition + latents, uncond and uncond + latents
        target = None
        if self._clip_guidance and request.clip_guidance_scale:
            with self._lock:
                self._adapters.encoders.select(())
                target = self._clip_guidance.target(prompt.kept)
        sizes = settings.size, *(each.image.size for each in references)
        longest = max(prompt.input_tokens, negative.input_tokens if negative else 0)
        return PreparedRequest(
            job=job,
            request=request,
            lora=lora,
            settings=settings,
            tokens=family.tokens(settings.size),
            reference_tokens=sum(family.tokens(each.image.size) for each in references),
            pixels=sum(map(math.prod, sizes)) + family.chunk_pixels(longest),
            timesteps=timesteps,
            prompt=prompt,
            negative_prompt=negative,
            condition=condition,
            uncond=uncond,
            target=target,
            edit=uploads.edit,
            logged=frozenset(map(event_key, log)),
        )

    def _truncate(self, request: ImageRequest, text: str, param: str) -> TruncatedPrompt:
        may_cut = request.truncate_prompt
        return self._family.truncate(text, in_chunks=not may_cut).checked(may_cut, param)

    def _condition(
        self, job: Job, lora: Selection, prompt: str | None, references: Sequence[Reference]
    ) -> Condition:
        family = self._family
        if references:
            return family.encode_edit(family.empty_prompt if prompt is None else prompt, references)
        # With its tenant, so that no one can time another's prompts.
        key = job.tenant, self._adapters.of_encoders(lora), prompt
        if (condition := self._prompts.get(key)) is None:
            condition = family.unconditional() if prompt is None else family.encode(prompt)
            size = sum(part.nbytes for part in condition)
            self._prompts.put(key, condition, max(size, CACHE_BYTES // CACHED_PROMPTS))
        return condition
