"""Conversations as clients write them, turned into the one form that chat templates take."""

from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, field_validator

from latentgate.gateway.json import Body, Items
from latentgate_models.contract.text import Chat, Json

MAX_SCHEMA_BYTES = 256 << 10
MAX_PIECES = 20_000  # messages, content parts and tool calls together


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
            parsed = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False)
            return parsed if isinstance(parsed, dict) else arguments
    except ValueError:
        pass
    return arguments


Schema = Annotated[Json, AfterValidator(_within_limit)]


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Call(Body):
    name: str
    arguments: Annotated[Json | str, BeforeValidator(_parsed)] = {}


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Part(Body):
    type: str = "text"
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise ValueError(f"text models read only text parts, so remove this {kind[:40]!r} part")
        return kind


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )

    def for_template(self) -> Json:
        # Templates test whether a key is present, so empty ones are left out.
        fields = {name: value for name, value in self.model_dump().items() if value}
        parts = [Part(text=self.content)] if isinstance(self.content, str) else self.content
        role = "system" if self.role == "developer" else self.role
        return fields | {"role": role, "content": "\n".join(part.text for part in parts)}


class Conversation(Body):
    messages: Items[Message] = []
    tools: Items[Tool] = Field([], max_length=128)
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")

    @field_validator("messages", mode="before")
    @classmethod
    def _few_enough(cls, messages: Any) -> Any:
        """Counted first, since checking each piece takes the event loop's time."""
        count = len(messages) if isinstance(messages, list) else 0
        for message in messages if 0 < count <= MAX_PIECES else []:
            if isinstance(message, dict):
                count += sum(len(value) for value in message.values() if isinstance(value, list))
        if count > MAX_PIECES:
            raise ValueError(f"send at most {MAX_PIECES} messages, parts and calls in all")
        return messages

    def chat(self, **template_kwargs: Any) -> Chat:
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.model_dump(exclude_none=True) for tool in self.tools],
            template_kwargs | self.chat_template_kwargs,
            self.add_generation_prompt,
        )
