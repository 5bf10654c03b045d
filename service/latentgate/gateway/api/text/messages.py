"""Conversations as clients write them, turned into the one form that chat templates take."""

from hashlib import sha256
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from latentgate.gateway import data_urls
from latentgate.gateway.api.text import unsupported as unsupported_fields
from latentgate.gateway.json import Body, Items
from latentgate.gateway.json_limits import parse_embedded
from latentgate_models.contract import RequestError
from latentgate_models.contract.image_limits import MAX_CHAT_IMAGES
from latentgate_models.contract.text import Chat, Json

MAX_SCHEMA_BYTES = 256 << 10
MAX_PIECES = 20_000  # messages, content parts and tool calls together


def few_enough(messages: Any) -> Any:
    """Counted first, since checking each piece takes the event loop's time."""
    count = len(messages) if isinstance(messages, list) else 0
    for message in messages if 0 < count <= MAX_PIECES else []:
        if isinstance(message, dict):
            count += sum(len(value) for value in message.values() if isinstance(value, list))
    if count > MAX_PIECES:
        raise ValueError(f"send at most {MAX_PIECES} messages, parts and calls in all")
    return messages


def _within_limit(schema: Json) -> Json:
    if (size := len(pydantic_core.to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, over the limit of {MAX_SCHEMA_BYTES}")
    return schema


def _parsed(arguments: object) -> object:
    """Clients send a call's arguments as JSON text; templates expect an object.

    A call that `max_tokens` cut short stays text, so that the conversation can still go on.
    """
    try:
        if isinstance(arguments, str):
            parsed = parse_embedded(arguments or "{}")
            return parsed if isinstance(parsed, dict) else arguments
    except ValueError:
        pass
    return arguments


Schema = Annotated[Json, AfterValidator(_within_limit)]


class Function(Body):
    unsupported = unsupported_fields.TOOL

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None


class Tool(Body):
    unsupported = unsupported_fields.TOOL

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=128)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Call(Body):
    name: str
    arguments: Annotated[Json | str, BeforeValidator(_parsed)] = {}


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class ImageUrl(Body):
    url: str = Field(description="A data URL. Nothing is fetched.")
    detail: Literal["auto", "low", "high", "original"] = Field(
        "auto", description="`low` first scales it down to fit 512 × 512."
    )


class Part(Body):
    unsupported = unsupported_fields.PART

    type: str = "text"
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: ImageUrl | None = None

    @field_validator("type")
    @classmethod
    def _text_or_image(cls, kind: str) -> str:
        if kind not in ("text", "input_text", "output_text", "refusal", "image_url"):
            raise ValueError(f"parts are `text` or `image_url`, so remove this {kind[:40]!r} part")
        return kind

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrapped(cls, url: object) -> object:
        return {"url": url} if url and isinstance(url, str) else url or None

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if self.type == "image_url" and not self.image_url:
            raise ValueError("an `image_url` part needs an `image_url`")
        if self.image_url and self.text:
            raise ValueError("give `text` and `image_url` a part each")
        return self


class Message(Body):
    unsupported = unsupported_fields.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] = ""
    refusal: str = Field("", exclude=True, description="Read as more of `content`.")
    name: str | None = None
    phase: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )

    def for_template(self, param: str, images: dict[str, bytes]) -> Json:
        """`param` is its place in the request. Its files are added to `images`."""
        # Templates test whether a key is present, so empty ones are left out.
        own = self.model_dump(exclude={"content"})
        fields = {name: value for name, value in own.items() if value}
        role = "system" if self.role == "developer" else self.role
        return fields | {"role": role, "content": self._content(param, images)}

    def _content(self, param: str, images: dict[str, bytes]) -> str | list[Json]:
        """Text, unless it has an image. Texts that follow each other become lines of one."""
        parts: list[Json] = []
        texts = [self.content] if isinstance(self.content, str) else []
        for i, part in enumerate(self.content if isinstance(self.content, list) else []):
            if not (image := part.image_url):
                texts.append(part.text)
                continue
            file = data_urls.decode(image.url, f"{param}.content[{i}].image_url")
            images[digest := sha256(file).hexdigest()] = file
            shown = {"type": "image", "image": digest, "detail": image.detail}
            parts, texts = [*parts, {"type": "text", "text": "\n".join(texts)}, shown], []
        text = "\n".join(filter(None, ["\n".join(texts), self.refusal]))
        return [*parts, {"type": "text", "text": text}] if parts else text


class Reasoning(Body):
    unsupported = unsupported_fields.REASONING

    effort: str | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))


class Conversation(Body):
    """All that decides a chat's prompt."""

    messages: Items[Message] = []
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    reasoning_effort: str | None = Field(None, description="`none` turns a model's thinking off.")
    reasoning: Reasoning = Field(default_factory=Reasoning, description="SGLang's spelling.")
    add_generation_prompt: bool | None = Field(
        None, description="By default, unless `continue_final_message` is set."
    )
    continue_final_message: bool = Field(False, description="The reply is more of that message.")
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")

    _few_enough = field_validator("messages", mode="before")(few_enough)

    def chat(self) -> Chat:
        if continues := self.continue_final_message:
            if self.add_generation_prompt:
                message = "Set only one of `continue_final_message` and `add_generation_prompt`."
                raise RequestError(message, "continue_final_message")
            if self.messages[-1].tool_calls:
                message = "A message with `tool_calls` cannot be continued: send their results."
                raise RequestError(message, "continue_final_message")
        thinking: Json = {}
        if effort := self.reasoning_effort or self.reasoning.effort:
            thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.reasoning.enabled is not None:
            thinking["enable_thinking"] = self.reasoning.enabled
        tools = [] if self.tool_choice == "none" else self.tools
        lists = (each.content for each in self.messages if isinstance(each.content, list))
        if (count := sum(bool(p.image_url) for parts in lists for p in parts)) > MAX_CHAT_IMAGES:
            message = f"A chat takes {MAX_CHAT_IMAGES} images at most, not {count}."
            raise RequestError(message, "messages")
        images: dict[str, bytes] = {}
        return Chat(
            [each.for_template(f"messages[{i}]", images) for i, each in enumerate(self.messages)],
            [tool.model_dump(exclude_none=True) for tool in tools],
            thinking | self.chat_template_kwargs,
            not continues and self.add_generation_prompt is not False,
            continues,
            images,
        )
