"""The bodies of image requests."""

import re
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from latentgate.gateway import data_urls
from latentgate.gateway.api.images import unsupported as unsupported_fields
from latentgate.gateway.json import Items, refuse
from latentgate.gateway.submit import GenerationBody
from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format, Schedule

SIZE = re.compile(r"([0-9]{1,6}) *[x×*] *([0-9]{1,6})")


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
    schedule: Annotated[Schedule | None, Lower] = Field(None, description="Of the noise levels.")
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

    strength: float | None = Field(None, description="The share of the steps to run, 0 to 1.")


class JsonEditBody(EditBody):
    image: Items[data_urls.DataUrl]
    mask: data_urls.DataUrl | None = None

    @field_validator("image", mode="before")
    @classmethod
    def _or_one(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="before")
    @classmethod
    def _under_one_name(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("images"):
            if fields.get("image"):
                raise ValueError("give `image` or `images`, not both")
            return fields | {"image": fields["images"]}
        return fields

    def files(self) -> tuple[list[bytes], bytes | None]:
        images = [data_urls.decode(url, "image") for url in self.image]
        return images, data_urls.decode(self.mask, "mask") if self.mask else None


class FormEditBody(EditBody):
    unsupported = unsupported_fields.EDIT | refuse("name each file `image`", "images")

    image: list[UploadFile] = Field(description="PNG, JPEG or WebP; several for some models.")
    mask: UploadFile | None = Field(None, description="Transparent or white where to repaint.")

    @model_validator(mode="before")
    @classmethod
    def _as_forms_send_it(cls, fields: Any) -> Any:
        """Clients name a list of files `image[]`, and send a blank for a field that is not set."""
        fields = {name: value for name, value in fields.items() if value != "" or name == "prompt"}
        names = [name for name in fields if name.partition("[")[0] == "image"]
        if given := [fields.pop(name) for name in names]:
            fields["image"] = [
                f for each in given for f in (each if isinstance(each, list) else [each])
            ]
        # An object arrives as `lora[name]`, `lora[scale]`, and is refused under its own name.
        return {name.partition("[")[0]: value for name, value in fields.items()} | fields
