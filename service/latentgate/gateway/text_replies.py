"""The text endpoints' replies. A whole reply is a chunk made from all the events of each choice,
so streamed and whole text cannot differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, Literal, NotRequired, cast

import msgspec
from typing_extensions import TypedDict

from latentgate.gateway.reply import Frame, Reply
from latentgate_models.contract import Done, Event, Job, Started
from latentgate_models.contract.text import (
    Delta,
    Echo,
    FinishReason,
    Logprob,
    TextRequest,
    Tokenized,
)


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]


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


class ReplyCall(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ReplyCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[ReplyMessage]
    delta: NotRequired[ReplyMessage]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(Envelope):
    choices: list[CompletionChoice]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    prompt: str
    max_model_len: int


class ChatReply(Reply, tag="chat"):
    include_usage: bool = False

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        kind = "chat.completion.chunk"
        if isinstance(event, Started):
            for index in range(cast(TextRequest, job.request).n):
                opening = _chat_choice(index, []) | {"delta": {"role": "assistant", "content": ""}}
                yield Frame(_envelope(job, kind, [opening]))
        elif isinstance(event, Delta):
            if (delta := _message(job, [event])) or event.logprob or event.finish:
                choice = _chat_choice(event.choice, [event]) | {"delta": delta}
                yield Frame(_envelope(job, kind, [choice]))
        elif isinstance(event, Done):
            yield from _closing(job, kind, event, self.include_usage)

    def whole(self, job: Job, log: Sequence[Event]) -> object:
        choices = []
        for index, deltas in _by_choice(log):
            message = _message(job, deltas)
            for call in message.get("tool_calls", []):
                del call["index"]
            blank = {"role": "assistant", "content": None if "tool_calls" in message else ""}
            choices.append(_chat_choice(index, deltas) | {"message": blank | message})
        return _envelope(job, "chat.completion", choices, log[-1])


class CompletionReply(Reply, tag="completion"):
    include_usage: bool = False

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Delta | Echo):
            choice = _completion_choice(event.choice, [event])
            if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
                yield Frame(_envelope(job, "text_completion", [choice]))
        elif isinstance(event, Done):
            yield from _closing(job, "text_completion", event, self.include_usage)

    def whole(self, job: Job, log: Sequence[Event]) -> object:
        choices = [_completion_choice(index, events) for index, events in _by_choice(log)]
        for choice in choices:
            if logprobs := choice["logprobs"]:  # a stop string's tokens were cut from the text
                end = len(choice["text"])
                logprobs["text_offset"] = [min(at, end) for at in logprobs["text_offset"]]
        return _envelope(job, "text_completion", choices, log[-1])


class TokenizeReply(Reply, tag="tokenize"):
    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Tokenized):
            yield Frame(self.whole(job, [event]))

    def whole(self, job: Job, log: Sequence[Event]) -> Tokens:
        [it] = [event for event in log if isinstance(event, Tokenized)]
        return Tokens(
            tokens=it.tokens, count=len(it.tokens), prompt=it.text, max_model_len=it.context_length
        )


def _by_choice(log: Sequence[Event]) -> list[tuple[int, list[Any]]]:
    choices = defaultdict(list)
    for event in log:
        if isinstance(event, Delta | Echo):
            choices[event.choice].append(event)
    return sorted(choices.items())


def _envelope(job: Job, kind: str, choices: Sequence[object], last: Event | None = None) -> object:
    body: Envelope = {"id": job.id, "object": kind, "created": job.created, "model": job.model}
    if isinstance(last, Done):
        body["usage"] = Usage(
            prompt_tokens=last.input_tokens,
            completion_tokens=last.output_tokens,
            total_tokens=last.input_tokens + last.output_tokens,
            prompt_tokens_details={"cached_tokens": last.cached_tokens},
        )
    return {**body, "choices": choices}


def _closing(job: Job, kind: str, done: Done, include_usage: bool) -> Iterator[Frame]:
    if include_usage:
        yield Frame(_envelope(job, kind, [], done))
    yield Frame("[DONE]")


def _token(piece: bytes) -> str:
    """A token that is part of a character is written as `bytes:\\xe9\\xbe`, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _message(job: Job, deltas: Sequence[Delta]) -> ReplyMessage:
    text = reasoning = ""
    calls: dict[int, ReplyCall] = {}
    for delta in deltas:
        text += delta.text
        reasoning += delta.reasoning
        for part in delta.calls:
            call = calls.setdefault(
                part.index, {"index": part.index, "function": {"arguments": ""}}
            )
            call["function"]["arguments"] += part.arguments
            if part.name is not None:
                digest = sha256(f"{job.id} {delta.choice} {part.index}".encode()).hexdigest()
                call["id"], call["type"] = f"call_{digest[:24]}", "function"
                call["function"]["name"] = part.name
    message: ReplyMessage = {"content": text} if text else {}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
    return message


def _entry(piece: bytes, value: float | None) -> TokenLogprob:
    return {"token": _token(piece), "bytes": list(piece), "logprob": value}


def _scored(logprob: Logprob) -> msgspec.Raw:
    """Encoded at once: as objects, a long reply's entries would take ten times the memory."""
    entry = _entry(logprob.piece, logprob.value)
    entry["top_logprobs"] = [_entry(*other) for other in logprob.top]
    return msgspec.Raw(msgspec.json.encode(entry))


def _chat_choice(index: int, deltas: Sequence[Delta]) -> dict[str, object]:
    content = [_scored(delta.logprob) for delta in deltas if delta.logprob]
    return {
        "index": index,
        "logprobs": {"content": content} if content else None,
        "finish_reason": deltas[-1].finish if deltas else None,
    }


def _completion_choice(index: int, events: Sequence[Delta | Echo]) -> CompletionChoice:
    text, finish = "", None
    scored: list[Logprob] = []
    for event in events:
        text += event.text
        if isinstance(event, Echo):
            scored += event.logprobs
        else:
            scored += [event.logprob] if event.logprob else []
            finish = event.finish
    logprobs = _completion_logprobs(scored) if scored else None
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _completion_logprobs(scored: list[Logprob]) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[_token(each.piece) for each in scored],
        token_logprobs=[each.value for each in scored],
        top_logprobs=[
            None
            if each.value is None
            else {_token(piece): value for piece, value in (*each.top, (each.piece, each.value))}
            for each in scored
        ],
        text_offset=[each.offset for each in scored],
    )
