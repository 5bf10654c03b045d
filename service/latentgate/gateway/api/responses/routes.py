"""The routes of `/v1/responses`. A stored response is its job, so any gateway can serve it."""

from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Response
from msgspec import structs

from latentgate.gateway.api.jobs import find_job
from latentgate.gateway.api.responses.body import InputItem, ResponsesBody
from latentgate.gateway.api.responses.formatter import ResponsesFormatter
from latentgate.gateway.api.text.translation import count_tokens
from latentgate.gateway.json import JsonResponse, JsonRoute
from latentgate.gateway.streaming import JobResponse, build_full_body
from latentgate.gateway.submit import OTHER_RESPONSES, JobSubmitter, TenantSubmitter
from latentgate_models.contract import Job, RequestError
from latentgate_models.contract.text import Json

router = APIRouter(prefix="/v1/responses", tags=["text"], route_class=JsonRoute)
STREAMED: dict[int | str, Any] = {200: OTHER_RESPONSES[200]}


class Stored(NamedTuple):
    job: Job
    formatter: ResponsesFormatter


@router.post("", responses=STREAMED)
async def create_response(submitter: TenantSubmitter, body: ResponsesBody) -> Response:
    """Fields of chat completions, such as `seed`, `top_k` and `stop`, work here too."""
    messages = await _conversation(submitter, body)
    chat = body.chat(messages)
    formatter = ResponsesFormatter(body.echo(chat), messages if body.store else [])
    response = await submitter.submit("resp", chat, chat.request(), formatter, body.store)
    if not isinstance(response, JobResponse):
        return await retrieve_response(submitter, response.headers["x-request-id"], chat.stream)
    response.keep_result = False  # clients store by default, so the oldest must make room
    return response


@router.post("/input_tokens")
async def count_input_tokens(submitter: TenantSubmitter, body: ResponsesBody) -> Response:
    return await count_tokens(submitter, body.chat(await _conversation(submitter, body)))


@router.get("/{response_id}", responses=STREAMED)
async def retrieve_response(
    submitter: TenantSubmitter,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int, Query(description="A stream resumes after this number.")] = -1,
) -> Response:
    stored = await _find(submitter, response_id, "id")
    if not stream:
        return JsonResponse(await _read(submitter, stored))
    formatter = structs.replace(stored.formatter, starting_after=starting_after)
    keep_alive = submitter.settings.keep_alive
    return JobResponse(submitter.broker, stored.job, formatter, True, keep_alive, (1, 0))


@router.post("/{response_id}/cancel")
async def cancel_response(submitter: TenantSubmitter, response_id: str) -> Response:
    stored = await _find(submitter, response_id, "id")
    await submitter.broker.cancel(stored.job.id)
    return JsonResponse(await _read(submitter, stored))


@router.delete("/{response_id}")
async def delete_response(submitter: TenantSubmitter, response_id: str) -> Response:
    stored = await _find(submitter, response_id, "id")
    await submitter.broker.cancel(stored.job.id)
    await submitter.broker.erase(stored.job.id)
    return JsonResponse({"id": response_id, "object": "response.deleted", "deleted": True})


async def _find(submitter: JobSubmitter, response_id: str, param: str) -> Stored:
    found = await find_job(submitter, response_id.replace("_", "-"))
    if found and isinstance(formatter := found[1], ResponsesFormatter):
        polled = formatter.echo["background"] and param == "id"
        if formatter.messages or polled:
            return Stored(found[0], formatter)
    message = f"There is no stored response {response_id[:80]!r}. It may have expired."
    raise RequestError(message, param, "response_not_found", 404)


async def _read(submitter: JobSubmitter, stored: Stored) -> Json:
    log = await submitter.broker.log(stored.job.id)
    return await build_full_body(stored.formatter, stored.job, log)  # type: ignore[return-value]


async def _output(submitter: JobSubmitter, stored: Stored, param: str) -> list[InputItem]:
    response = await _read(submitter, stored)
    if response["status"] not in ("completed", "incomplete"):
        raise RequestError(f"The response {response['id']} is {response['status']}.", param)
    return list(map(InputItem.model_validate, response["output"]))


async def _conversation(submitter: JobSubmitter, body: ResponsesBody) -> list[Json]:
    """Chat messages, with the previous response and every reference spelled out."""
    messages, items = list[Json](), body.items()
    if body.previous_response_id:
        previous = await _find(submitter, body.previous_response_id, "previous_response_id")
        messages = previous.formatter.messages
        items = await _output(submitter, previous, "previous_response_id") + items
    stored: dict[str, InputItem] = {}
    read = set[str]()
    for item in items:
        if item.is_reference:
            response_id = "resp_" + item.id.partition("_")[2].partition("_")[0]
            if item.id and response_id not in read:
                read.add(response_id)
                response = await _find(submitter, response_id, "input")
                stored |= {each.id: each for each in await _output(submitter, response, "input")}
            if item.id not in stored:  # repeats would let a small body stand for a huge one
                message = "An item needs a `role`, a `type`, or a stored item's `id`, given once."
                raise RequestError(message, "input")
            item = stored.pop(item.id)
        item.add_to(messages)
    return messages
