"""`/v1/completions`: its request body, its response formatter and its route."""

from collections.abc import Iterator, Sequence
from typing import Any, NotRequired, cast

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from latentgate.gateway.api.text import unsupported as unsupported_fields
from latentgate.gateway.api.text.body import (
    ADD_SPECIAL,
    EXAMPLE_MODEL,
    LIMIT,
    Count,
    TextBody,
    TokenId,
)
from latentgate.gateway.api.text.formatting import (
    Envelope,
    PromptFields,
    by_choice,
    closing_frames,
    envelope,
    prompt_fields,
    token_ids,
    token_text,
)
from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate.gateway.json import Items, JsonRoute
from latentgate.gateway.submit import OTHER_RESPONSES, TenantSubmitter
from latentgate_models.contract import Done, Event, Job
from latentgate_models.contract.text import (
    Delta,
    Echo,
    FinishReason,
    Logprob,
    TextRequest,
)

router = APIRouter(tags=["text"], route_class=JsonRoute)


class CompletionBody(TextBody):
    unsupported = unsupported_fields.COMPLETION
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model": EXAMPLE_MODEL, "prompt": "Once upon a time", "max_tokens": 32}]
        }
    )

    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    max_tokens: Count = Field(16, validation_alias=LIMIT)
    add_special_tokens: bool = ADD_SPECIAL
    suffix: str = Field("", description="For masked models: `max_tokens` fill the gap up to it.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    def request(self) -> TextRequest:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if several else [prompt]
        return self._request(
            prompts,
            self.max_tokens,
            logprobs=self.logprobs,
            echo=self.echo,
            suffix=self.suffix,
            add_special_tokens=self.add_special_tokens,
        )


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(PromptFields):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]


class Completion(Envelope):
    choices: list[CompletionChoice]


class CompletionFormatter(ResponseFormatter, tag="completion"):
    include_usage: bool = False

    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Delta | Echo):
            choice = _completion_choice(job, event.choice, [event])
            if any(value for name, value in choice.items() if name != "index"):
                yield Frame(envelope(job, "text_completion", [choice]))
        elif isinstance(event, Done):
            yield from closing_frames(job, "text_completion", event, self.include_usage)

    def full_body(self, job: Job, log: Sequence[Event]) -> object:
        choices = [_completion_choice(job, index, events) for index, events in by_choice(log)]
        for choice in choices:
            if logprobs := choice["logprobs"]:  # a stop string's tokens were cut from the text
                end = len(choice["text"])
                logprobs["text_offset"] = [min(at, end) for at in logprobs["text_offset"]]
        return envelope(job, "text_completion", choices, log[-1])


@router.post("/v1/completions", response_model=Completion, responses=OTHER_RESPONSES)
async def complete(submitter: TenantSubmitter, body: CompletionBody) -> Response:
    """Continues plain text."""
    formatter = CompletionFormatter(body.stream_options.include_usage)
    return await submitter.submit("cmpl", body, body.request(), formatter)


def _completion_choice(job: Job, index: int, events: Sequence[Delta | Echo]) -> CompletionChoice:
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
    choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}
    return cast(CompletionChoice, choice | prompt_fields(job, events) | token_ids(job, events))


def _completion_logprobs(scored: list[Logprob]) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[token_text(each.piece) for each in scored],
        token_logprobs=[each.value for each in scored],
        top_logprobs=[
            None
            if each.value is None
            else {
                token_text(piece): value for piece, value in (*each.top, (each.piece, each.value))
            }
            for each in scored
        ],
        text_offset=[each.offset for each in scored],
    )
