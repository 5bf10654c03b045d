"""An image job's events, in OpenAI's formats."""

from collections.abc import Iterator, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate_models.contract import Event, Job
from latentgate_models.contract.image import (
    Format,
    ImageRequest,
    Picture,
    Preview,
    Progress,
    format_size,
)


class TokenDetails(TypedDict):
    text_tokens: int
    image_tokens: int


class ImageUsage(TypedDict):
    input_tokens: int
    input_tokens_details: TokenDetails
    output_tokens: int
    total_tokens: int


class Image(TypedDict):
    seed: int
    b64_json: NotRequired[bytes]  # JSON holds bytes as base64
    url: NotRequired[str]
    truncated: NotRequired[dict[str, str]]  # for each prompt that was cut, the end that went unread


class Images(TypedDict):
    created: int
    model: str
    data: list[Image]
    size: str
    output_format: Format
    background: Literal["opaque"]
    usage: ImageUsage


class ImageFormatter(ResponseFormatter, tag="image"):
    # With `response_format: "url"`: where the job's files are served, and the key to them.
    files: str | None = None
    secret: str | None = None

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        request = _request(job)
        fields: dict[str, object]
        match event:
            case Progress():
                kind, fields = "progress", {"step": event.step, "steps": event.steps}
            case Preview():
                kind = "partial_image"
                fields = {"partial_image_index": event.number, "b64_json": event.data}
            case Picture():  # OpenAI's event has the image itself, whatever the response format
                kind = "completed"
                fields = {**self._image(job, event), "b64_json": event.data}
                fields["usage"] = _usage(request, [event])
            case _:
                return
        if not isinstance(event, Progress):
            fields |= {
                "size": format_size(event.size),
                "output_format": request.output_format,
                "background": "opaque",
                "quality": "auto",
            }
        name = f"{'image_generation' if request.image is None else 'image_edit'}.{kind}"
        yield Frame({"type": name, "index": event.index, "created_at": job.created, **fields}, name)

    def full_body(self, job: Job, log: Sequence[Event]) -> Images:
        places = {event.index: at for at, event in enumerate(log) if isinstance(event, Picture)}
        pictures = sorted((e for e in log if isinstance(e, Picture)), key=lambda each: each.index)
        return Images(
            created=job.created,
            model=job.model,
            data=[self._image(job, each, f"?after={places[each.index]}") for each in pictures],
            size=format_size(pictures[0].size),
            output_format=_request(job).output_format,
            background="opaque",
            usage=_usage(_request(job), pictures),
        )

    def file(self, job: Job, log: Sequence[Event], name: str) -> tuple[bytes, str] | None:
        """The content and media type of the file that a `url` ends in."""
        for event in log:
            if isinstance(event, Picture) and name == _file_name(job, event):
                return event.data, f"image/{_request(job).output_format}"
        return None

    def _image(self, job: Job, picture: Picture, query: str = "") -> Image:
        image = Image(seed=picture.seed)
        if self.files is None:
            image["b64_json"] = picture.data
        else:
            image["url"] = f"{self.files}/{job.id}/{self.secret}/{_file_name(job, picture)}{query}"
        cuts = {"prompt": picture.truncated, "negative_prompt": picture.truncated_negative}
        if made := {param: cut for param, cut in cuts.items() if cut is not None}:
            image["truncated"] = made
        return image


def _request(job: Job) -> ImageRequest:
    assert isinstance(job.request, ImageRequest)
    return job.request


def _file_name(job: Job, picture: Picture) -> str:
    return f"{picture.index}.{_request(job).output_format}"


def _usage(request: ImageRequest, pictures: list[Picture]) -> ImageUsage:
    text, each = pictures[0].input_tokens, pictures[0].output_tokens
    image = pictures[0].reference_tokens or (0 if request.image is None else each)
    return ImageUsage(
        input_tokens=text + image,
        input_tokens_details=TokenDetails(text_tokens=text, image_tokens=image),
        output_tokens=each * len(pictures),
        total_tokens=text + image + each * len(pictures),
    )
