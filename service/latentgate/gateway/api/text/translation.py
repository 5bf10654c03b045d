"""What the APIs that are translated into a chat completion share."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from fastapi import Response
from pydantic import ConfigDict

from latentgate.gateway.api.chat import ChatBody
from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate.gateway.json import Body, refuse
from latentgate.gateway.submit import GenerationBody, JobSubmitter
from latentgate_models.contract import Event, Job
from latentgate_models.contract.text import Json, Tokenized, TokenizeRequest

CHAT_ONLY = refuse(
    "use /v1/chat/completions",
    "logprobs top_logprobs prompt_logprobs return_token_ids",
    n=[1],
    n_cmpl=[1],
)


class TranslatedBody(Body):
    """Fields that it does not declare mean what they do in a chat completion."""

    model_config = ConfigDict(extra="allow")

    def _as_chat(self, messages: list[Json], **fields: object) -> ChatBody:
        # Many templates take only one system message.
        leading = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
        system = [part for message in leading for part in parts(message["content"])]
        joined: list[Json] = [{"role": "system", "content": system}] if system else []
        messages = [
            each | {"reasoning": "".join(each["reasoning"])} if "reasoning" in each else each
            for each in joined + messages[len(leading) :]
        ]
        given = {name: value for name, value in fields.items() if value is not None}
        return ChatBody.model_validate({**(self.model_extra or {}), **given, "messages": messages})


def parts(content: str | list[Json]) -> list[Json]:
    return (
        [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content
    )


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def tool_call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def extend_reply(
    messages: list[Json],
    reasoning: str = "",
    content: Sequence[Json] = (),
    call: Json | None = None,
) -> None:
    """Adds one block to the assistant's message at the end, which it starts if need be."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "reasoning": [], "content": [], "tool_calls": []})
    messages[-1]["reasoning"] += [reasoning] if reasoning else []  # joined once, in `_as_chat`
    messages[-1]["content"] += content
    messages[-1]["tool_calls"] += [call] if call else []


class TokenCountFormatter(ResponseFormatter, tag="token_count"):
    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Tokenized):
            yield Frame(self.full_body(job, [event]))

    def full_body(self, job: Job, log: Sequence[Event]) -> Json:
        [tokenized] = [event for event in log if isinstance(event, Tokenized)]
        return {"object": "response.input_tokens", "input_tokens": len(tokenized.tokens)}


async def count_tokens(submitter: JobSubmitter, chat: ChatBody) -> Response:
    body, request = GenerationBody(model=chat.model), TokenizeRequest(chat.chat())
    return await submitter.submit("tok", body, request, TokenCountFormatter())
