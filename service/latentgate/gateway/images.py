"""The image endpoints."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field, FiniteFloat

from latentgate.gateway.desk import CallersDesk, Generation
from latentgate.gateway.json import JsonRoute
from latentgate.gateway.reply import Frame, Reply
from latentgate_models.contract import Event, Job
from latentgate_models.contract.image import ImageRequest, Picture

router = APIRouter(prefix="/v1/images", tags=["images"], route_class=JsonRoute)


class ImageBody(Generation):
    prompt: str
    negative_prompt: str | None = None
    n: Annotated[int, Field(ge=1, le=10)] = 1
    size: Annotated[str, Field(pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")] = "auto"
    num_inference_steps: Annotated[int, Field(ge=1)] | None = None
    guidance_scale: FiniteFloat | None = None


class ImageReply(Reply, tag="image"):
    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Picture):
            name = "image_generation.completed"
            yield Frame({"type": name, "b64_json": event.data, "seed": event.seed}, name)

    def whole(self, job: Job, log: Sequence[Event]) -> object:
        pictures = sorted((e for e in log if isinstance(e, Picture)), key=lambda each: each.index)
        data = [{"b64_json": picture.data, "seed": picture.seed} for picture in pictures]
        return {"created": job.created, "data": data}  # bytes are encoded as base64


@router.post("/generations")
async def generate_images(desk: CallersDesk, body: ImageBody) -> Response:
    width, _, height = body.size.partition("x")
    request = ImageRequest(
        body.prompt,
        body.negative_prompt,
        body.n,
        (int(width), int(height)) if height else None,
        body.num_inference_steps,
        body.guidance_scale,
        truncate_prompt=desk.settings.truncate_prompt,
        embed_settings=desk.settings.embed_settings,
    )
    return await desk.submit("img", body, request, ImageReply())
