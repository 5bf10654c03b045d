"""The limits of image requests. They need no model, so a gateway refuses without queueing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest

MAX_IMAGES = 16
MAX_PARTIAL_IMAGES = 3
MAX_STEPS = 1000
MAX_SCALE = 100  # of either guidance, and of the shift
MAX_LORAS = 8  # of one request
MAX_CHARACTERS = 32_000
# A size is checked with the model, so that its refusal can name the nearest valid one.
MAX_SIDE = 4096
MAX_PIXELS = 2048 * 2048
MAX_UPLOADS = 10  # of one edit
MAX_CHAT_IMAGES = 64
MAX_UPLOAD_PIXELS = 52_000_000  # a phone camera's
UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")


def check_limits(request: ImageRequest) -> None:
    for param, value, low, high in (
        ("n", request.n, 1, MAX_IMAGES),
        ("num_inference_steps", request.num_inference_steps, 1, MAX_STEPS),
        ("guidance_scale", request.guidance_scale, 0, MAX_SCALE),
        ("clip_guidance_scale", request.clip_guidance_scale, 0, MAX_SCALE),
        ("flow_shift", request.flow_shift, 1 / MAX_SCALE, MAX_SCALE),
        ("strength", request.strength, 0, 1),
        ("output_compression", request.output_compression, 0, 100),
        ("partial_images", request.partial_images, 0, MAX_PARTIAL_IMAGES),
    ):
        if value is not None and not low <= value <= high:
            raise RequestError(f"{param} is {value}. Set it from {low} to {high}.", param)
    if len(request.lora) > MAX_LORAS or len({each.name for each in request.lora}) < len(
        request.lora
    ):
        raise RequestError(f"List {MAX_LORAS} adapters at most in lora, and each once.", "lora")
    if not all(abs(each.scale) <= MAX_SCALE for each in request.lora):
        raise RequestError(f"Set each scale in lora from -{MAX_SCALE} to {MAX_SCALE}.", "lora")
    for param, text in (("prompt", request.prompt), ("negative_prompt", request.negative_prompt)):
        if text and len(text) > MAX_CHARACTERS:
            message = (
                f"{param} has {len(text)} characters. Shorten it to {MAX_CHARACTERS} or fewer."
            )
            raise RequestError(message, param)
    for param, given in (("mask", request.mask), ("strength", request.strength)):
        if given is not None and request.image is None:
            raise RequestError(f"{param} belongs to an edit. Send an image with it.", param)
    if (count := len(request.uploads)) > MAX_UPLOADS:
        raise RequestError(f"An edit takes {MAX_UPLOADS} images at most, not {count}.", "image")
    for param, upload in (*(("image", each) for each in request.uploads), ("mask", request.mask)):
        if upload is not None:
            check_upload(upload, param)


def check_upload(data: bytes, param: str, name: str = "") -> None:
    with open_upload(data, param, name) as image:
        image.verify()  # the header and checksums, without decoding


@contextmanager
def open_upload(data: bytes, param: str, name: str = "") -> Iterator[Image.Image]:
    """Refuses a file that is too large, or that fails while it is open, by its `name`."""
    name = name or param
    try:
        image = Image.open(io.BytesIO(data), formats=UPLOAD_FORMATS)
        if image.width * image.height > MAX_UPLOAD_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        message = f"{name} has more than {MAX_UPLOAD_PIXELS} pixels. Scale it down."
        raise RequestError(message, param, status=413) from None
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders fails in its own way
        message = f"{name} is damaged, or is not an image. Send a whole PNG, JPEG or WebP file."
        raise RequestError(message, param) from None
