"""The bodies of image requests."""

import re
from typing import Annotated, Any, Literal

import pydantic_core
from fastapi import UploadFile
from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from latentgate.gateway import data_urls
from latentgate.gateway.api.images import unsupported as unsupported_fields
from latentgate.gateway.json import Body, Items, refuse
from latentgate.gateway.submit import GenerationBody
from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format, Schedule

SIZE = re.compile(r"([0-9]{1,6}) *[x×*] *([0-9]{1,6})")


def _lower(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


Lower = BeforeValidator(_lower)


class LoraBody(Body):
    unsupported = refuse(
        "name an adapter that the operator has loaded", "path local_path"
    ) | refuse("use `scale`", strength=(), weight=(), multiplier=(), lora_scale=())

    name: str = Field(max_length=256, description="As the operator named it with `--lora`.")
    scale: float = 1.0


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
    lora: Items[LoraBody] = Field([], description="Adapters to stack; in a form, as JSON.")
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
                "adapters in `lora`"
            )
        return text

    @field_validator("lora", mode="before")
    @classmethod
    def _as_clients_send_it(cls, value: Any) -> Any:
        """One adapter needs no list, a name needs no object, and a form holds JSON as text."""
        items = []
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and item.lstrip().startswith(("[", "{")):
                item = pydantic_core.from_json(item, allow_inf_nan=False)
            items += item if isinstance(item, list) else [item]
        return [{"name": item} if isinstance(item, str) else item for item in items if item]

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
        if lora := [(name, fields.pop(name)) for name in list(fields) if name.startswith("lora[")]:
            fields["lora"] = _lora_of_form(lora)
        # Any other object arrives as `name[key]`, and is refused under its own name.
        return {name.partition("[")[0]: value for name, value in fields.items()} | fields


def _lora_of_form(fields: list[tuple[str, Any]]) -> list[dict[str, Any]]:
    """From `lora[name]`, `lora[0][name]`, or `lora[][name]` once for each adapter."""
    adapters: dict[tuple[str, int], dict[str, Any]] = {}
    counts = set()
    for name, given in fields:
        index, _, key = name.removesuffix("]").rpartition("[")
        values = given if isinstance(given, list) else [given]
        counts.add(len(values))
        for place, value in enumerate(values):
            adapters.setdefault((index, place), {})[key or "name"] = value
    if len(counts) > 1:
        raise ValueError("in a form, give every adapter of `lora` a scale, or send `lora` as JSON")
    return list(adapters.values())
