"""The request body of `/v1/responses`, and the chat completion that it stands for."""

from typing import Literal

from pydantic import ConfigDict, Field, field_validator

from latentgate.gateway.api.chat import ChatBody
from latentgate.gateway.api.text.body import EXAMPLE_MODEL
from latentgate.gateway.api.text.messages import few_enough
from latentgate.gateway.api.text.translation import (
    CHAT_ONLY,
    TranslatedBody,
    extend_reply,
    image_part,
    parts,
    tool_call,
)
from latentgate.gateway.json import Body, Items, refuse
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Json


class ContentPart(Body):
    unsupported = refuse("send an image as a data URL in `image_url`", "file_id")

    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: str | None = None

    def for_chat(self) -> Json:
        if self.type == "input_image":
            return image_part(self.image_url, self.detail)
        return {"type": "text", "text": self.text or self.refusal}


class InputItem(Body):
    unsupported = refuse("call tools by their plain names", "namespace")

    type: Literal[
        "message", "function_call", "function_call_output", "reasoning", "item_reference"
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[ContentPart] = ""
    summary: Items[ContentPart] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | Items[ContentPart] = ""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type == "message" and not self.role)

    def add_to(self, messages: list[Json]) -> None:
        content = _parts(self.content)
        if self.type == "function_call":
            extend_reply(messages, call=tool_call(self.call_id, self.name, self.arguments))
        elif self.type == "function_call_output":
            result = _parts(self.output)
            messages.append({"role": "tool", "tool_call_id": self.call_id, "content": result})
        elif self.type == "reasoning":
            texts = (part.get("text", "") for part in content or _parts(self.summary))
            extend_reply(messages, reasoning="".join(texts))
        elif self.role == "assistant":
            extend_reply(messages, content=content)
        else:
            messages.append({"role": self.role, "content": content})


def _parts(content: str | list[ContentPart]) -> list[Json]:
    return parts(content) if isinstance(content, str) else [part.for_chat() for part in content]


class FunctionTool(Body):
    unsupported = refuse("every tool is in the prompt", "defer_loading")

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @field_validator("type")
    @classmethod
    def _not_hosted(cls, kind: str) -> str:
        if kind != "function":
            raise ValueError(f"this server runs no tools, so give {kind[:40]!r} as a `function`")
        return kind

    def for_chat(self) -> Json:
        return {"function": self.model_dump(include={"name", "description", "parameters"})}


class ToolChoice(Body):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[FunctionTool] | None = None

    def for_chat(self) -> Json:
        if self.type == "function":
            return {"type": "function", "function": {"name": self.name}}
        tools = [{"type": "function", "function": {"name": t.name}} for t in self.tools or []]
        return {"type": self.type, "allowed_tools": {"mode": self.mode or "auto", "tools": tools}}


class TextConfig(Body):
    unsupported = refuse("ask for it in `instructions`", verbosity=["medium"])

    format: Json = {"type": "text"}


class ReasoningConfig(Body):
    unsupported = refuse("the template decides", mode=["standard"], context=["auto"])

    effort: str | None = None


class ResponsesBody(TranslatedBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"model": EXAMPLE_MODEL, "input": "Why is the sky blue?", "max_output_tokens": 64}
            ]
        }
    )
    unsupported = (
        CHAT_ONLY
        | refuse("use `input`", "messages")
        | refuse("use `previous_response_id`", "conversation")
        | refuse("send the text in `instructions` and `input`", "prompt")
        | refuse("shorten the input yourself", "context_management", truncation=["disabled"])
        | refuse("nothing is moderated here", "moderation")
    )

    input: str | Items[InputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = Field(True, description="Keep the response, and its input, for `--result-ttl`.")
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: Items[str] = []
    metadata: dict[str, str] = Field({}, max_length=16, fail_fast=True)
    truncation: str = "disabled"

    _few_enough = field_validator("input", mode="before")(few_enough)

    def items(self) -> list[InputItem]:
        text = self.input
        return [InputItem(role="user", content=text)] if isinstance(text, str) else text

    def chat(self, messages: list[Json]) -> ChatBody:
        if not messages:
            raise RequestError("Give `input`, or a `previous_response_id`.", "input")
        if "message.output_text.logprobs" in self.include:
            raise RequestError("For logprobs, use /v1/chat/completions.", "include")
        choice, wanted = self.tool_choice, self.text.format
        named = {"json_schema": wanted} if wanted.get("type") == "json_schema" else {}
        return self._as_chat(
            [{"role": "system", "content": self.instructions or ""}, *messages],
            max_completion_tokens=self.max_output_tokens,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
            response_format={"type": wanted.get("type")} | named
            if "text" in self.model_fields_set
            else None,
            reasoning_effort=self.reasoning.effort,
        )

    def echo(self, chat: ChatBody) -> Json:
        """The fields that a response repeats."""
        own = self.model_dump(exclude={"input", "include", *(self.model_extra or {})})
        if not isinstance(self.tool_choice, str):
            own["tool_choice"] = self.tool_choice.model_dump(exclude_none=True)
        shared = {"background", "parallel_tool_calls", "temperature", "top_p"}
        return own | chat.model_dump(include=shared)
