"""What the text endpoints' responses share. A full response is a chunk made from all the events of
each choice, so streamed and unstreamed text cannot differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NotRequired

from typing_extensions import TypedDict

from latentgate.gateway.formatter import Frame
from latentgate_models.contract import Done, Event, Job
from latentgate_models.contract.text import (
    Delta,
    Echo,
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


def by_choice(log: Sequence[Event]) -> list[tuple[int, list[Any]]]:
    choices = defaultdict(list)
    for event in log:
        if isinstance(event, Delta | Echo):
            choices[event.choice].append(event)
    return sorted(choices.items())


def envelope(job: Job, kind: str, choices: Sequence[object], last: Event | None = None) -> object:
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
