"""The routes of `/v1/messages`."""

from fastapi import APIRouter, Response

from latentgate.gateway.api.anthropic.body import MessagesBody
from latentgate.gateway.api.anthropic.formatter import MessageFormatter
from latentgate.gateway.api.text.translation import count_tokens
from latentgate.gateway.errors import ANTHROPIC_PATH
from latentgate.gateway.json import JsonRoute
from latentgate.gateway.submit import OTHER_RESPONSES, TenantSubmitter

router = APIRouter(prefix=ANTHROPIC_PATH, tags=["text"], route_class=JsonRoute)


@router.post("", responses=OTHER_RESPONSES)
async def create_message(submitter: TenantSubmitter, body: MessagesBody) -> Response:
    """Fields of chat completions, such as `seed` and `min_p`, work here too."""
    chat = body.chat()
    return await submitter.submit("msg", chat, chat.request(), MessageFormatter())


@router.post("/count_tokens")
async def count_message_tokens(submitter: TenantSubmitter, body: MessagesBody) -> Response:
    return await count_tokens(submitter, body.chat())
