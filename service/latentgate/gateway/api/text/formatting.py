"""What the text endpoints' responses share. A full response is a chunk made from all the events of
each choice, so streamed and unstreamed text cannot differ."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, NotRequired, cast

from typing_extensions import TypedDict

from latentgate.gateway.formatter import Frame
from latentgate_models.contract import Done, Event, Job
from latentgate_models.contract.text import Delta, Echo, Json, RankedToken, TextRequest


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str


class PromptFields(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, RankedLogprob] | None]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]


def by_choice(log: Sequence[Event]) -> list[tuple[int, list[Any]]]:
    choices = defaultdict(list)
    for event in log:
        if isinstance(event, Delta | Echo):
            choices[event.choice].append(event)
    return sorted(choices.items())


def prompt_fields(job: Job, events: Iterable[Event]) -> PromptFields:
    """vLLM's fields for the prompt of the first `Echo`, where they were asked for."""
    request, fields = cast(TextRequest, job.request), PromptFields()
    if echo := next((event for event in events if isinstance(event, Echo)), None):
        if request.return_token_ids:
            fields["prompt_token_ids"] = echo.tokens
        if request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *map(_ranked, echo.ranked)]
    return fields


def _ranked(tokens: list[RankedToken]) -> dict[str, RankedLogprob]:
    return {
        str(each.token): RankedLogprob(
            logprob=each.logprob, rank=each.rank, decoded_token=token_text(each.piece)
        )
        for each in tokens
    }


def token_ids(job: Job, events: Iterable[Event]) -> dict[str, list[int]]:
    if not cast(TextRequest, job.request).return_token_ids:
        return {}
    return {"token_ids": [e.token for e in events if isinstance(e, Delta) and e.token is not None]}


def envelope(job: Job, kind: str, choices: Sequence[object], last: Event | None = None) -> Json:
    body: Envelope = {"id": job.id, "object": kind, "created": job.created, "model": job.model}
    if isinstance(last, Done):
        body["usage"] = Usage(
            prompt_tokens=last.input_tokens,
            completion_tokens=last.output_tokens,
            total_tokens=last.input_tokens + last.output_tokens,
            prompt_tokens_details={"cached_tokens": last.cached_tokens},
        )
    return {**body, "choices": choices}


def closing_frames(job: Job, kind: str, done: Done, include_usage: bool) -> Iterator[Frame]:
    if include_usage:
        yield Frame(envelope(job, kind, [], done))
    yield Frame("[DONE]")


def call_id(job: Job, choice: int, index: int) -> str:
    return "call_" + sha256(f"{job.id} {choice} {index}".encode()).hexdigest()[:24]


def token_text(piece: bytes) -> str:
    """A token that is part of a character is written as `bytes:\\xe9\\xbe`, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
