"""The text endpoints."""

from fastapi import APIRouter, Response

from latentgate.gateway.desk import OTHER_FORMS, CallersDesk, Generation
from latentgate.gateway.json import JsonRoute
from latentgate.gateway.text_bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from latentgate.gateway.text_replies import (
    ChatCompletion,
    ChatReply,
    Completion,
    CompletionReply,
    TokenizeReply,
    Tokens,
)
from latentgate_models.contract.text import TokenizeRequest

router = APIRouter(tags=["text"], route_class=JsonRoute)


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=OTHER_FORMS)
async def chat(desk: CallersDesk, body: ChatBody) -> Response:
    """Continues a conversation, through the model's own chat template."""
    reply = ChatReply(body.stream_options.include_usage)
    return await desk.submit("chatcmpl", body, body.request(), reply)


@router.post("/v1/completions", response_model=Completion, responses=OTHER_FORMS)
async def complete(desk: CallersDesk, body: CompletionBody) -> Response:
    """Continues plain text."""
    reply = CompletionReply(body.stream_options.include_usage)
    return await desk.submit("cmpl", body, body.request(), reply)


@router.post("/tokenize", response_model=Tokens)
async def tokenize(desk: CallersDesk, body: TokenizeBody) -> Response:
    """The tokens that the model would read for a `prompt`, or for `messages`."""
    return await desk.submit("tok", Generation(model=body.model), body.request(), TokenizeReply())


@router.post("/detokenize", response_model=Tokens)
async def detokenize(desk: CallersDesk, body: DetokenizeBody) -> Response:
    """The text of `tokens`, in `prompt`."""
    request = TokenizeRequest(body.tokens)
    return await desk.submit("tok", Generation(model=body.model), request, TokenizeReply())
