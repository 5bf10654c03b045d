"""The request body of `/v1/messages`, and the chat completion that it stands for."""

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
from latentgate_models.contract.text import Json


class Source(Body):
    type: Literal["base64", "text"] = Field(description="Nothing is fetched from a URL.")
    media_type: str
    data: str


class ContentBlock(Body):
    unsupported = refuse("nothing is cited here", citations=[[], {"enabled": False}])

    type: Literal["text", "image", "document", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    source: Source | None = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | Items[ContentBlock]" = ""
    is_error: bool = False

    def part(self) -> Json:
        """One that a chat cannot hold keeps its type, and is refused there."""
        if self.type == "image" and self.source:
            return image_part(f"data:{self.source.media_type};base64,{self.source.data}")
        if self.source and self.source.type == "text":
            texts = self.title, self.context, self.source.data
            return {"type": "text", "text": "\n".join(filter(None, texts))}
        return {"type": self.type, "text": self.text}


def _parts(content: str | list[ContentBlock]) -> list[Json]:
    return parts(content) if isinstance(content, str) else [block.part() for block in content]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def add_to(self, messages: list[Json]) -> None:
        content = self.content
        for block in (
            [ContentBlock(type="text", text=content)] if isinstance(content, str) else content
        ):
            if block.type == "tool_result":
                result = parts("Error:" * block.is_error) + _parts(block.content)
                messages.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
                )
            elif block.type == "tool_use":
                extend_reply(messages, call=tool_call(block.id, block.name, block.input))
            elif block.type == "thinking":
                extend_reply(messages, reasoning=block.thinking)
            elif self.role == "assistant":
                extend_reply(messages, content=[block.part()])
            elif messages and messages[-1]["role"] == self.role:
                messages[-1]["content"].append(block.part())
            else:
                messages.append({"role": self.role, "content": [block.part()]})


class ClientTool(Body):
    unsupported = refuse("every tool is in the prompt", "defer_loading") | refuse(
        "put them in `description`", "input_examples"
    )

    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None

    @field_validator("type")
    @classmethod
    def _not_hosted(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(f"this server has no tools, so give {kind[:40]!r} an `input_schema`")
        return kind

    def for_chat(self) -> Json:
        own = self.model_dump(include={"name", "description"})
        return {"function": own | {"parameters": self.input_schema}}


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Json | str:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class JsonFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: JsonFormat | None = None


class MessagesBody(TranslatedBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": EXAMPLE_MODEL,
                    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
                    "max_tokens": 64,
                }
            ]
        }
    )
    unsupported = CHAT_ONLY | refuse("this server runs no tools", "container mcp_servers")

    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[ContentBlock] = ""
    stop_sequences: Items[str] | None = None
    tools: Items[ClientTool] = []
    tool_choice: ToolUse = Field(default_factory=ToolUse)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: JsonFormat | None = Field(None, description="Now `output_config.format`.")
    context_management: Json = Field({}, description="The whole conversation is always read.")

    _few_enough = field_validator("messages", mode="before")(few_enough)

    def chat(self) -> ChatBody:
        messages: list[Json] = []
        for turn in self.messages:
            turn.add_to(messages)
        wanted = self.output_config.format or self.output_format
        prefilled = bool(messages) and messages[-1]["role"] == "assistant"
        return self._as_chat(
            [{"role": "system", "content": _parts(self.system)}, *messages],
            stop=self.stop_sequences,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=wanted and wanted.model_dump(by_alias=True),
            reasoning={
                "enabled": self.thinking.type != "disabled",
                "effort": self.output_config.effort,
            },
            continue_final_message=prefilled,
            add_generation_prompt=not prefilled,
        )
