"""Any job, from any gateway: its state, its events and its end."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Response

from latentgate.broker import wire
from latentgate.broker.gateway_client import CANCELLED
from latentgate.gateway.api.anthropic.formatter import MessageFormatter
from latentgate.gateway.api.chat import ChatFormatter
from latentgate.gateway.api.completions import CompletionFormatter
from latentgate.gateway.api.images.formatter import ImageFormatter
from latentgate.gateway.api.pooling import EmbeddingFormatter, RerankFormatter
from latentgate.gateway.api.responses.formatter import ResponsesFormatter
from latentgate.gateway.api.text.translation import TokenCountFormatter
from latentgate.gateway.api.tokenize import TokenizeFormatter
from latentgate.gateway.errors import error_body
from latentgate.gateway.formatter import ResponseFormatter
from latentgate.gateway.json import JsonResponse
from latentgate.gateway.streaming import JobResponse, build_full_body
from latentgate.gateway.submit import JobState, JobSubmitter, TenantSubmitter, describe
from latentgate_models.contract import Done, Failed, Job, RequestError

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_FORMATTER = msgspec.json.Decoder(
    ChatFormatter
    | CompletionFormatter
    | TokenizeFormatter
    | ImageFormatter
    | EmbeddingFormatter
    | RerankFormatter
    | ResponsesFormatter
    | MessageFormatter
    | TokenCountFormatter
)


class _Owned(msgspec.Struct):
    """What every release can read of a job."""

    tenant: str = ""


async def find_job(submitter: JobSubmitter, job_id: str) -> tuple[Job, ResponseFormatter] | None:
    found = await submitter.broker.find(job_id)
    if found and msgspec.json.decode(found[0], type=_Owned).tenant == submitter.tenant:
        try:
            return wire.decode_job(found[0]), wire.decode_exactly(_FORMATTER, found[1])
        except msgspec.DecodeError as error:
            message = f"This gateway is older than the job, and cannot present it: {error}."
            raise RequestError(f"{message} Try again.", status=503) from None
    return None


async def _find(submitter: JobSubmitter, job_id: str) -> tuple[Job, ResponseFormatter]:
    if found := await find_job(submitter, job_id):
        return found
    raise RequestError("There is no such job. It may have expired.", "id", "job_not_found", 404)


@router.get("/{job_id}", response_model=JobState)
async def retrieve_job(submitter: TenantSubmitter, job_id: str) -> Response:
    """A completed job's `result` is the body that its endpoint would have given."""
    job, formatter = await _find(submitter, job_id)
    log = await submitter.broker.latest(job_id)
    if log and isinstance(log[0], Done):
        log = await submitter.broker.log(job_id)
    match log[-1:]:
        case [Done()]:
            state = describe(job, "completed") | {
                "result": await build_full_body(formatter, job, log)
            }
        case [Failed() as failure]:
            status = "cancelled" if failure.code == CANCELLED.code else "failed"
            state = {**describe(job, status), **error_body(failure)}
        case _:
            state = describe(job, "running" if log else "queued")
    return JsonResponse(state)


@router.delete("/{job_id}", response_model=JobState)
async def delete_job(submitter: TenantSubmitter, job_id: str) -> Response:
    """Cancels a job that has not ended, and erases one that has."""
    job, _ = await _find(submitter, job_id)
    if await submitter.broker.cancel(job_id):
        return JsonResponse(describe(job, "cancelled"))
    await submitter.broker.erase(job_id)
    return JsonResponse(describe(job, "deleted"))


@router.get(
    "/{job_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def job_events(
    submitter: TenantSubmitter,
    job_id: str,
    last_event_id: Annotated[str | None, Header(pattern=r"^([1-9][0-9]{0,8}-[0-9]{1,9})?$")] = None,
) -> Response:
    """The job's stream in its endpoint's format: all of it, or what follows `Last-Event-ID`."""
    job, formatter = await _find(submitter, job_id)
    number, part = map(int, (last_event_id or "1-0").split("-"))
    if last_event_id and not await submitter.broker.page(job_id, number - 1, limit=1):
        raise RequestError("This job has no event with that id.", "Last-Event-ID")
    return JobResponse(
        submitter.broker, job, formatter, True, submitter.settings.keep_alive, (number, part)
    )
