"""Requests and events of image models."""

from typing import Literal

from latentgate_models.contract.value import Value

Format = Literal["png", "jpeg", "webp"]
Schedule = Literal["karras"]
Size = tuple[int, int]  # width, height


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


class Lora(Value, frozen=True):  # type: ignore[misc]
    """One of the adapters that the operator named."""

    name: str
    scale: float = 1.0


class ImageRequest(Value, tag="image"):
    """`None` leaves a setting to the checkpoint. Image i is drawn with the job's seed + i."""

    prompt: str
    negative_prompt: str | None = None
    n: int = 1
    size: Size | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    clip_guidance_scale: float = 0.0
    sampler: str | None = None
    flow_shift: float | None = None
    truncate_prompt: bool = False
    image: bytes | None = None  # the file to edit, as uploaded
    mask: bytes | None = None  # its transparent pixels are repainted, or else its white ones
    strength: float | None = None
    output_format: Format = "png"
    output_compression: int = 100  # quality of JPEG and WebP
    # A PNG carries what reproduces it. The API's default is false, but stored jobs omit a true.
    embed_settings: bool = True
    progress: bool = False  # report each step
    partial_images: int = 0  # previews of each image
    more_images: tuple[bytes, ...] = ()  # an edit's further references, after `image`
    schedule: Schedule | None = None
    lora: tuple[Lora, ...] = ()  # stacked, with the one that `Job.model` may name

    @property
    def uploads(self) -> tuple[bytes, ...]:
        return () if self.image is None else (self.image, *self.more_images)


class Progress(Value, tag="progress"):
    index: int
    step: int  # steps finished
    steps: int


class Preview(Value, tag="preview"):
    index: int
    number: int  # from 0, for each image
    size: Size
    data: bytes


class Picture(Value, tag="picture"):
    index: int
    seed: int
    size: Size
    data: bytes
    truncated: str | None = None  # the end of the prompt, where the model did not read it
    truncated_negative: str | None = None  # likewise of the negative prompt
    input_tokens: int = 0  # of the prompt
    output_tokens: int = 0  # patches of this image
    reference_tokens: int = 0  # patches of the uploads, where the model attends to them
