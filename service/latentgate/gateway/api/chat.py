"""`/v1/chat/completions`: its request body, its response formatter and its route."""

from collections.abc import Iterator, Sequence
from typing import Literal, NotRequired, cast

import msgspec
from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from latentgate.gateway.api.text import unsupported as unsupported_fields
from latentgate.gateway.api.text.body import EXAMPLE_MODEL, Count, TextBody
from latentgate.gateway.api.text.formatting import (
    Envelope,
    PromptFields,
    by_choice,
    call_id,
    closing_frames,
    envelope,
    prompt_fields,
    token_ids,
    token_text,
)
from latentgate.gateway.api.text.messages import AllowedTools, Conversation, Message, NamedTool
from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate.gateway.json import Items, JsonRoute
from latentgate.gateway.submit import OTHER_RESPONSES, TenantSubmitter
from latentgate_models.contract import Done, Event, Job, RequestError, Started
from latentgate_models.contract.text import (
    Delta,
    Echo,
    FinishReason,
    Logprob,
    TextRequest,
    ToolChoice,
)

router = APIRouter(tags=["text"], route_class=JsonRoute)


class ChatBody(TextBody, Conversation):
    unsupported = unsupported_fields.CHAT
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": EXAMPLE_MODEL,
                    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
                    "max_completion_tokens": 64,
                }
            ]
        }
    )

    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = Field(None, description="By default, all that fit.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    parallel_tool_calls: bool = True

    def request(self) -> TextRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        limit = self.max_completion_tokens
        return self._request(
            [self.chat()],
            self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            tool_choice=self._tool_choice(),
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            wanted = ToolChoice("required", self._name(choice), parallel=False)
        elif isinstance(choice, AllowedTools):
            subset = choice.allowed_tools
            wanted = ToolChoice(subset.mode, None, parallel, list(map(self._name, subset.tools)))
        else:
            wanted = ToolChoice(choice, parallel=parallel)
        if wanted.mode == "required" and (not self.tools or wanted.allowed == []):
            raise RequestError("`tool_choice: required` needs `tools`.", "tool_choice")
        if wanted.mode == "required" and self.continue_final_message:
            message = "A call cannot be required of a message that is continued."
            raise RequestError(message, "tool_choice")
        return wanted

    def _name(self, chosen: NamedTool) -> str:
        if chosen.function.name not in (names := [tool.function.name for tool in self.tools]):
            raise RequestError(f"`tool_choice` must name one of `tools`: {names}.", "tool_choice")
        return chosen.function.name


class TokenLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float | None
    top_logprobs: NotRequired[list["TokenLogprob"]]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ResponseToolCall(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall


class ResponseMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ResponseToolCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[ResponseMessage]
    delta: NotRequired[ResponseMessage]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]


class ChatCompletion(Envelope, PromptFields):
    choices: list[ChatChoice]


class ChatFormatter(ResponseFormatter, tag="chat"):
    include_usage: bool = False

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        kind, request = "chat.completion.chunk", cast(TextRequest, job.request)
        # The first chunk holds the prompt's fields, so it waits for them.
        echoes = request.return_token_ids or request.prompt_logprobs is not None
        if isinstance(event, Echo if echoes else Started):
            for index in [event.choice] if isinstance(event, Echo) else range(request.n):
                opening = _chat_choice(job, index, [])
                opening["delta"] = {"role": "assistant", "content": ""}
                yield Frame({**envelope(job, kind, [opening]), **prompt_fields(job, [event])})
        elif isinstance(event, Delta):
            delta = _message(job, [event])
            if delta or event.logprob or event.finish or request.return_token_ids:
                choice = _chat_choice(job, event.choice, [event]) | {"delta": delta}
                yield Frame(envelope(job, kind, [choice]))
        elif isinstance(event, Done):
            yield from closing_frames(job, kind, event, self.include_usage)

    def full_body(self, job: Job, log: Sequence[Event]) -> object:
        choices = []
        for index, events in by_choice(log):
            deltas = [event for event in events if isinstance(event, Delta)]
            message = _message(job, deltas)
            for call in message.get("tool_calls", []):
                del call["index"]
            blank = {"role": "assistant", "content": None if "tool_calls" in message else ""}
            choices.append(_chat_choice(job, index, deltas) | {"message": blank | message})
        return {**envelope(job, "chat.completion", choices, log[-1]), **prompt_fields(job, log)}


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=OTHER_RESPONSES)
async def chat(submitter: TenantSubmitter, body: ChatBody) -> Response:
    """Continues a conversation, through the model's own chat template."""
    formatter = ChatFormatter(body.stream_options.include_usage)
    return await submitter.submit("chatcmpl", body, body.request(), formatter)


def _message(job: Job, deltas: Sequence[Delta]) -> ResponseMessage:
    text = reasoning = ""
    calls: dict[int, ResponseToolCall] = {}
    for delta in deltas:
        text += delta.text
        reasoning += delta.reasoning
        for part in delta.calls:
            call = calls.setdefault(
                part.index, {"index": part.index, "function": {"arguments": ""}}
            )
            call["function"]["arguments"] += part.arguments
            if part.name is not None:
                call["id"], call["type"] = call_id(job, delta.choice, part.index), "function"
                call["function"]["name"] = part.name
    message: ResponseMessage = {"content": text} if text else {}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
    return message


def _entry(piece: bytes, value: float | None) -> TokenLogprob:
    return {"token": token_text(piece), "bytes": list(piece), "logprob": value}


def _scored(logprob: Logprob) -> msgspec.Raw:
    """Encoded at once: as objects, a long response's entries would take ten times the memory."""
    entry = _entry(logprob.piece, logprob.value)
    entry["top_logprobs"] = [_entry(*other) for other in logprob.top]
    return msgspec.Raw(msgspec.json.encode(entry))


def _chat_choice(job: Job, index: int, deltas: Sequence[Delta]) -> dict[str, object]:
    content = [_scored(delta.logprob) for delta in deltas if delta.logprob]
    return {
        "index": index,
        "logprobs": {"content": content} if content else None,
        "finish_reason": deltas[-1].finish if deltas else None,
        **token_ids(job, deltas),
    }
