"""`/tokenize` and `/detokenize`: their request bodies, response formatter and routes."""

from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response
from pydantic import AliasChoices, ConfigDict, Field
from typing_extensions import TypedDict

from latentgate.gateway.api.text import unsupported as unsupported_fields
from latentgate.gateway.api.text.body import ADD_SPECIAL, EXAMPLE_MODEL, TokenId
from latentgate.gateway.api.text.messages import Conversation
from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate.gateway.json import Body, Items, JsonRoute
from latentgate.gateway.submit import GenerationBody, TenantSubmitter
from latentgate_models.contract import Event, Job, RequestError
from latentgate_models.contract.text import (
    Tokenized,
    TokenizeRequest,
)

router = APIRouter(tags=["text"], route_class=JsonRoute)


class TokenizeBody(Conversation):
    unsupported = unsupported_fields.TOKENIZE
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "prompt": "Hello there"}]}
    )

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = ADD_SPECIAL

    def request(self) -> TokenizeRequest:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        if (
            self.messages
            and self.add_special_tokens
            and "add_special_tokens" in self.model_fields_set
        ):
            message = "The chat template adds the special tokens: leave `add_special_tokens` out."
            raise RequestError(message, "add_special_tokens")
        prompt = self.chat() if self.prompt is None else self.prompt
        return TokenizeRequest(prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    unsupported = unsupported_fields.DETOKENIZE
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "tokens": [19556, 665]}]}
    )

    model: str | None = None
    tokens: Items[TokenId]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    prompt: str
    max_model_len: int


class TokenizeFormatter(ResponseFormatter, tag="tokenize"):
    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Tokenized):
            yield Frame(self.full_body(job, [event]))

    def full_body(self, job: Job, log: Sequence[Event]) -> Tokens:
        [it] = [event for event in log if isinstance(event, Tokenized)]
        return Tokens(
            tokens=it.tokens, count=len(it.tokens), prompt=it.text, max_model_len=it.context_length
        )


@router.post("/tokenize", response_model=Tokens)
async def tokenize(submitter: TenantSubmitter, body: TokenizeBody) -> Response:
    """The tokens that the model would read for a `prompt`, or for `messages`."""
    return await submitter.submit(
        "tok", GenerationBody(model=body.model), body.request(), TokenizeFormatter()
    )


@router.post("/detokenize", response_model=Tokens)
async def detokenize(submitter: TenantSubmitter, body: DetokenizeBody) -> Response:
    """The text of `tokens`, in `prompt`."""
    request = TokenizeRequest(body.tokens)
    return await submitter.submit(
        "tok", GenerationBody(model=body.model), request, TokenizeFormatter()
    )
