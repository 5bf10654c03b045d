"""Any job, from any gateway: its state, its events and its end."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Response

from latentgate.broker import wire
from latentgate.broker.dispatcher import CANCELLED
from latentgate.gateway.delivery import Delivery, whole_body
from latentgate.gateway.desk import CallersDesk, Desk, JobState, describe
from latentgate.gateway.errors import error_body
from latentgate.gateway.images import ImageReply
from latentgate.gateway.json import JsonResponse
from latentgate.gateway.reply import Reply
from latentgate.gateway.text_replies import ChatReply, CompletionReply, TokenizeReply
from latentgate_models.contract import Done, Failed, Job, RequestError

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_decode_reply = msgspec.json.Decoder(
    ChatReply | CompletionReply | TokenizeReply | ImageReply
).decode


async def _find(desk: Desk, job_id: str) -> tuple[Job, Reply]:
    if found := await desk.dispatcher.find(job_id):
        job = wire.decode_job(found[0])
        if job.tenant == desk.tenant:
            return job, _decode_reply(found[1])
    raise RequestError("There is no such job. It may have expired.", "id", "job_not_found", 404)


@router.get("/{job_id}", response_model=JobState)
async def retrieve_job(desk: CallersDesk, job_id: str) -> Response:
    """A completed job's `result` is the body that its endpoint would have given."""
    job, reply = await _find(desk, job_id)
    log = await desk.dispatcher.latest(job_id)
    if log and isinstance(log[0], Done):
        log = await desk.dispatcher.log(job_id)
    match log[-1:]:
        case [Done()]:
            state = describe(job, "completed") | {"result": await whole_body(reply, job, log)}
        case [Failed() as failure]:
            status = "cancelled" if failure.code == CANCELLED.code else "failed"
            state = {**describe(job, status), **error_body(failure)}
        case _:
            state = describe(job, "running" if log else "queued")
    return JsonResponse(state)


@router.delete("/{job_id}", response_model=JobState)
async def delete_job(desk: CallersDesk, job_id: str) -> Response:
    """Cancels a job that has not ended, and erases one that has."""
    job, _ = await _find(desk, job_id)
    if await desk.dispatcher.cancel(job_id):
        return JsonResponse(describe(job, "cancelled"))
    await desk.dispatcher.erase(job_id)
    return JsonResponse(describe(job, "deleted"))


@router.get(
    "/{job_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def job_events(
    desk: CallersDesk,
    job_id: str,
    last_event_id: Annotated[str | None, Header(pattern=r"^([1-9][0-9]{0,8}-[0-9]{1,9})?$")] = None,
) -> Response:
    """The job's stream in its endpoint's format: all of it, or what follows `Last-Event-ID`."""
    job, reply = await _find(desk, job_id)
    number, part = map(int, (last_event_id or "1-0").split("-"))
    if last_event_id and not await desk.dispatcher.page(job_id, number - 1, limit=1):
        raise RequestError("This job has no event with that id.", "Last-Event-ID")
    return Delivery(desk.dispatcher, job, reply, True, desk.settings.keep_alive, (number, part))
