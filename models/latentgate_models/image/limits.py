"""The checks that need no model, so that a gateway can refuse a request without queueing it."""

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest
from latentgate_models.image.uploads import check_upload

MAX_IMAGES = 16
MAX_PARTIAL_IMAGES = 3
MAX_STEPS = 1000
MAX_SCALE = 100  # of either guidance, and of the shift
MAX_CHARACTERS = 32_000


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
    for param, text in (("prompt", request.prompt), ("negative_prompt", request.negative_prompt)):
        if text and len(text) > MAX_CHARACTERS:
            message = (
                f"{param} has {len(text)} characters. Shorten it to {MAX_CHARACTERS} or fewer."
            )
            raise RequestError(message, param)
    for param, given in (("mask", request.mask), ("strength", request.strength)):
        if given is not None and request.image is None:
            raise RequestError(f"{param} belongs to an edit. Send an image with it.", param)
    for param, upload in (("image", request.image), ("mask", request.mask)):
        if upload is not None:
            check_upload(upload, param)
