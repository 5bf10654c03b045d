"""The image endpoints."""

import asyncio
import secrets
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Form, Query, Request, Response
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from latentgate.broker import wire
from latentgate.gateway.api.images.bodies import EditBody, FormEditBody, ImageBody, JsonEditBody
from latentgate.gateway.api.images.formatter import ImageFormatter, Images
from latentgate.gateway.json import JsonRoute
from latentgate.gateway.submit import OTHER_RESPONSES, JobSubmitter, TenantSubmitter
from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest, Lora
from latentgate_models.contract.image_limits import check_limits

EDITS = "/v1/images/edits"
FILES = "/v1/images/files"

router = APIRouter(tags=["images"], route_class=JsonRoute)


@router.post("/v1/images/generations", response_model=Images, responses=OTHER_RESPONSES)
async def generate_images(submitter: TenantSubmitter, http: Request, body: ImageBody) -> Response:
    return await _submit(submitter, http, body)


class _UnlessFormRoute(JsonRoute):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] == "http":
            kind = Headers(scope=scope).get("content-type", "")
            if kind.lower().startswith("multipart/"):
                return Match.NONE, {}
        return super().matches(scope)


async def edit_image_in_json(
    submitter: TenantSubmitter, http: Request, body: JsonEditBody
) -> Response:
    return await _submit_edit(submitter, http, body, *await asyncio.to_thread(body.files))


router.add_api_route(
    EDITS,
    edit_image_in_json,
    methods=["POST"],
    include_in_schema=False,  # OpenAPI has one entry for a path and method
    route_class_override=_UnlessFormRoute,
)


@router.post(EDITS, response_model=Images, responses=OTHER_RESPONSES)
async def edit_image(
    submitter: TenantSubmitter,
    http: Request,
    body: Annotated[FormEditBody, Form(media_type="multipart/form-data")],
) -> Response:
    """Editing by instruction, image-to-image or inpainting.

    The same fields can be sent as JSON, with data URLs in `image` or `images`, and in `mask`.
    """
    images = [await each.read() for each in body.image]
    return await _submit_edit(
        submitter, http, body, images, await body.mask.read() if body.mask else None
    )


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


async def _submit_edit(
    submitter: JobSubmitter, http: Request, body: EditBody, images: list[bytes], mask: bytes | None
) -> Response:
    if not images:
        raise RequestError("An edit needs an image.", "image")
    edit = {"image": images[0], "more_images": tuple(images[1:]), "mask": mask}
    return await _submit(submitter, http, body, **edit, strength=body.strength)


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
        schedule=body.schedule,
        lora=tuple(Lora(each.name, each.scale) for each in body.lora),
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
