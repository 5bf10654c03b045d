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
from latentgate.gateway import image_unsupported
from latentgate.gateway.desk import OTHER_FORMS, CallersDesk, Desk, Generation
from latentgate.gateway.image_replies import ImageReply, Images
from latentgate.gateway.json import JsonRoute
from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format, ImageRequest
from latentgate_models.image.limits import check_limits

FILES = "/v1/images/files"
SIZE = re.compile(r"([0-9]{1,6}) *[x×*] *([0-9]{1,6})")

router = APIRouter(tags=["images"], route_class=JsonRoute)


def _lower(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


Lower = BeforeValidator(_lower)


class ImageBody(Generation):
    """Settings that are left out follow the checkpoint. `quality` and `style` have no effect."""

    unsupported = image_unsupported.GENERATION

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
        if tag := image_unsupported.PROMPT_TAG.search(text):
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
    unsupported = image_unsupported.EDIT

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


@router.post("/v1/images/generations", response_model=Images, responses=OTHER_FORMS)
async def generate_images(desk: CallersDesk, http: Request, body: ImageBody) -> Response:
    return await _submit(desk, http, body)


async def _need_form(http: Request) -> None:
    if not http.headers["content-type"].lower().startswith("multipart/"):
        raise RequestError("Send an edit as multipart/form-data, with `image` as a file.", "image")


@router.post(
    "/v1/images/edits",
    response_model=Images,
    responses=OTHER_FORMS,
    dependencies=[Depends(_need_form)],
)
async def edit_image(
    desk: CallersDesk,
    http: Request,
    body: Annotated[EditBody, Form(media_type="multipart/form-data")],
) -> Response:
    """Image-to-image or, with a mask, inpainting."""
    if len(body.image) != 1:
        raise RequestError(f"An edit takes one image, not {len(body.image)}.", "image")
    image, mask = await body.image[0].read(), await body.mask.read() if body.mask else None
    return await _submit(desk, http, body, image=image, mask=mask, strength=body.strength)


@router.get(
    FILES + "/{job_id}/{secret}/{name}",
    response_class=Response,
    responses={200: {"content": {"image/*": {}}}},
)
async def image_file(
    desk: CallersDesk,
    job_id: str,
    secret: str,
    name: str,
    after: Annotated[
        int | None, Query(ge=0, lt=2**31, description="Spares reading the job's other images.")
    ] = None,
) -> Response:
    """What a reply's `url` points to, for as long as its job's result is kept."""
    dispatcher = desk.dispatcher
    if found := await dispatcher.find(job_id):
        with suppress(msgspec.ValidationError):  # the job of another endpoint
            reply = msgspec.json.decode(found[1], type=ImageReply)
            if reply.secret and secrets.compare_digest(reply.secret.encode(), secret.encode()):
                log = await (
                    dispatcher.log(job_id) if after is None else dispatcher.page(job_id, after, 1)
                )
                if file := reply.file(wire.decode_job(found[0]), log, name):
                    return Response(
                        file[0], media_type=file[1], headers={"cache-control": "private"}
                    )
    raise RequestError("There is no such image. It may have expired.", status=404)


async def _submit(desk: Desk, http: Request, body: ImageBody, **edit: Any) -> Response:
    settings, followed = desk.settings, body.stream or body.background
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
        progress=body.progress and followed,
        partial_images=body.partial_images if followed else 0,
        **edit,
    )
    if edit:  # checking a large file would pause every stream
        await asyncio.to_thread(check_limits, request)
    else:
        check_limits(request)
    reply = ImageReply()
    if body.response_format == "url":
        reply = ImageReply(str(http.base_url).rstrip("/") + FILES, secrets.token_urlsafe(16))
    return await desk.submit("img", body, request, reply, keep=reply.files is not None)
