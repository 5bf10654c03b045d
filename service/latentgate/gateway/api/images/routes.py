"""The image endpoints."""

import asyncio
import re
import secrets
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Form, Query, Request, Response, UploadFile
from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from latentgate.broker import wire
from latentgate.gateway.api.images import unsupported as unsupported_fields
from latentgate.gateway.api.images.formatter import ImageFormatter, Images
from latentgate.gateway.json import JsonRoute
from latentgate.gateway.submit import OTHER_RESPONSES, GenerationBody, JobSubmitter, TenantSubmitter
from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format, ImageRequest
from latentgate_models.contract.image_limits import check_limits

FILES = "/v1/images/files"
SIZE = re.compile(r"([0-9]{1,6}) *[x×*] *([0-9]{1,6})")

router = APIRouter(tags=["images"], route_class=JsonRoute)


def _lower(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


Lower = BeforeValidator(_lower)


class ImageBody(GenerationBody):
    """Settings that are left out follow the checkpoint. `quality` and `style` have no effect."""

    unsupported = unsupported_fields.GENERATION

    prompt: str = Field(examples=["a red sneaker"])
    negative_prompt: str | None = None
    n: int = Field(1, description="Image i is drawn with the seed + i.")
    size: Annotated[str, Lower] = Field("auto", description="`WIDTHxHEIGHT`, or `auto`.")
    width: int | None = Field(None, ge=1, le=999_999, description="With `height`, for `size`.")
    height: int | None = Field(None, ge=1, le=999_999)
    num_inference_steps: int | None = Field(
        None, validation_alias=AliasChoices("num_inference_steps", "steps")
    )
    guidance_scale: float | None = None
    clip_guidance_scale: float = Field(0, description="For a model with a CLIP image tower.")
    sampler: Annotated[str | None, Lower] = None
    flow_shift: float | None = Field(None, description="For a flow-matching model.")
    truncate_prompt: bool | None = Field(None, description="Cut a prompt that is too long.")
    embed_settings: bool | None = Field(None, description="A PNG carries its prompt and settings.")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Annotated[Format, Lower] = "png"
    output_compression: int = Field(100, description="The quality of a JPEG or WebP, 0 to 100.")
    partial_images: int = Field(0, description="Previews of each image that a stream sends.")
    progress: bool = Field(False, description="A stream reports each step.")

    @field_validator("prompt", "negative_prompt")
    @classmethod
    def _without_settings(cls, text: str) -> str:
        if tag := unsupported_fields.PROMPT_TAG.search(text):
            raise ValueError(
                f"settings in a prompt (`{tag[0]}`) are not supported. Send them as fields, and "
                "name an adapter in `model`"
            )
        return text

    @field_validator("background", mode="before")
    @classmethod
    def _or_openais(cls, value: Any) -> Any:
        """OpenAI's image API uses this name for the picture's own background."""
        if value == "transparent":
            raise ValueError("these models draw no transparency. Use `opaque`, or leave it out")
        return False if value in ("auto", "opaque") else value

    @field_validator("output_format", mode="before")
    @classmethod
    def _or_jpg(cls, value: Any) -> Any:
        return "jpeg" if _lower(value) == "jpg" else value

    def dimensions(self) -> tuple[int, int] | None:
        if self.width and self.height:
            return self.width, self.height
        if self.width or self.height:
            raise RequestError("Give both width and height, or size.", "size")
        if self.size in ("auto", ""):
            return None
        if not (sides := SIZE.fullmatch(self.size)):
            raise RequestError("Give size as WIDTHxHEIGHT, such as 1024x1024, or auto.", "size")
        return int(sides[1]), int(sides[2])


class EditBody(ImageBody):
    unsupported = unsupported_fields.EDIT

    image: list[UploadFile] = Field(description="One PNG, JPEG or WebP file.")
    mask: UploadFile | None = Field(None, description="Its transparent pixels are repainted.")
    strength: float | None = Field(None, description="The share of the steps to run, 0 to 1.")

    @model_validator(mode="before")
    @classmethod
    def _as_forms_send_it(cls, fields: Any) -> Any:
        """Clients name a list of files `image[]`, and send a blank for a field that is not set."""
        fields = {name: value for name, value in fields.items() if value != "" or name == "prompt"}
        if listed := fields.pop("image[]", None):
            fields["image"] = listed if isinstance(listed, list) else [listed]
        # An object arrives as `lora[name]`, `lora[scale]`, and is refused under its own name.
        return {name.partition("[")[0]: value for name, value in fields.items()} | fields


@router.post("/v1/images/generations", response_model=Images, responses=OTHER_RESPONSES)
async def generate_images(submitter: TenantSubmitter, http: Request, body: ImageBody) -> Response:
    return await _submit(submitter, http, body)


async def _need_form(http: Request) -> None:
    if not http.headers["content-type"].lower().startswith("multipart/"):
        raise RequestError("Send an edit as multipart/form-data, with `image` as a file.", "image")


@router.post(
    "/v1/images/edits",
    response_model=Images,
    responses=OTHER_RESPONSES,
    dependencies=[Depends(_need_form)],
)
async def edit_image(
    submitter: TenantSubmitter,
    http: Request,
    body: Annotated[EditBody, Form(media_type="multipart/form-data")],
) -> Response:
    """Image-to-image or, with a mask, inpainting."""
    if len(body.image) != 1:
        raise RequestError(f"An edit takes one image, not {len(body.image)}.", "image")
    image, mask = await body.image[0].read(), await body.mask.read() if body.mask else None
    return await _submit(submitter, http, body, image=image, mask=mask, strength=body.strength)


@router.get(
    FILES + "/{job_id}/{secret}/{name}",
    response_class=Response,
    responses={200: {"content": {"image/*": {}}}},
)
async def image_file(
    submitter: TenantSubmitter,
    job_id: str,
    secret: str,
    name: str,
    after: Annotated[
        int | None, Query(ge=0, lt=2**31, description="Spares reading the job's other images.")
    ] = None,
) -> Response:
    """What a response's `url` points to, for as long as its job's result is kept."""
    broker = submitter.broker
    if found := await broker.find(job_id):
        with suppress(msgspec.ValidationError):  # the job of another endpoint
            formatter = msgspec.json.decode(found[1], type=ImageFormatter)
            if formatter.secret and secrets.compare_digest(
                formatter.secret.encode(), secret.encode()
            ):
                log = await (broker.log(job_id) if after is None else broker.page(job_id, after, 1))
                if file := formatter.file(wire.decode_job(found[0]), log, name):
                    return Response(
                        file[0], media_type=file[1], headers={"cache-control": "private"}
                    )
    raise RequestError("There is no such image. It may have expired.", status=404)


async def _submit(submitter: JobSubmitter, http: Request, body: ImageBody, **edit: Any) -> Response:
    settings, reads_events = submitter.settings, body.stream or body.background
    request = ImageRequest(
        prompt=body.prompt,
        negative_prompt=body.negative_prompt,
        n=body.n,
        size=body.dimensions(),
        num_inference_steps=body.num_inference_steps,
        guidance_scale=body.guidance_scale,
        clip_guidance_scale=body.clip_guidance_scale,
        sampler=body.sampler,
        flow_shift=body.flow_shift,
        truncate_prompt=(
            settings.truncate_prompt if body.truncate_prompt is None else body.truncate_prompt
        ),
        output_format=body.output_format,
        output_compression=body.output_compression,
        embed_settings=settings.embed_settings
        if body.embed_settings is None
        else body.embed_settings,
        progress=body.progress and reads_events,
        partial_images=body.partial_images if reads_events else 0,
        **edit,
    )
    if edit:  # checking a large file would pause every stream
        await asyncio.to_thread(check_limits, request)
    else:
        check_limits(request)
    formatter = ImageFormatter()
    if body.response_format == "url":
        formatter = ImageFormatter(
            str(http.base_url).rstrip("/") + FILES, secrets.token_urlsafe(16)
        )
    return await submitter.submit(
        "img", body, request, formatter, keep_result=formatter.files is not None
    )
