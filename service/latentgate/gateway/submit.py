"""Job submission: every endpoint's request becomes a queued job and a response."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Depends, Response
from fastapi import Request as HttpRequest
from msgspec import Struct, structs
from pydantic import Field
from typing_extensions import TypedDict

from latentgate.broker import wire
from latentgate.broker.gateway_client import GatewayClient
from latentgate.broker.transport import UNBATCHED, Admission, Quota, Submission
from latentgate.gateway.errors import Error
from latentgate.gateway.formatter import ResponseFormatter
from latentgate.gateway.json import Body, JsonResponse
from latentgate.gateway.metrics import GatewayMetrics
from latentgate.gateway.model_registry import ModelRegistry
from latentgate.gateway.prefixes import prefix_hashes
from latentgate.gateway.streaming import JobResponse
from latentgate.logs import about
from latentgate.settings import HttpSettings
from latentgate_models.contract import Job, Request, RequestError, images_refused, model_kind
from latentgate_models.contract.image_limits import check_upload
from latentgate_models.contract.text import Chat, TextRequest, TokenizeRequest

logger = logging.getLogger(__name__)

DEFAULT_STORED_BYTES = 256 << 20  # for each key, where the store has no limit of its own
MAX_NAME = 64  # characters; a request's longer strings are part of its body


class GenerationBody(Body):
    """The fields that all generating endpoints share."""

    model: str | None = Field(None, description="May be left out if only one model fits.")
    seed: int | None = Field(None, description="The same seed gives the same result. -1 is random.")
    stream: bool = False
    background: bool = Field(False, description="Answer 202 at once; see /v1/jobs/{id}.")


class JobState(TypedDict):
    id: str
    object: Literal["job"]
    model: str
    created: int
    status: Literal["queued", "running", "completed", "failed", "cancelled", "deleted"]
    result: NotRequired[dict[str, Any]]
    error: NotRequired[Error]


# What a generating endpoint may send beside its whole JSON body, for the OpenAPI document.
OTHER_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    202: {"model": JobState, "description": "With `background`."},
}


@dataclass(frozen=True)
class JobSubmitter:
    settings: HttpSettings
    broker: GatewayClient
    models: ModelRegistry
    metrics: GatewayMetrics
    tenant: str = ""

    async def submit(
        self,
        prefix: str,
        body: GenerationBody,
        request: Request,
        formatter: ResponseFormatter,
        keep_result: bool = False,
    ) -> Response:
        """`prefix` starts the job's id. `keep_result` keeps its result for `--result-ttl`."""
        settings = self.settings
        served = await self.models.find(body.model, model_kind(request))
        if images := _prompt_images(request):
            if cause := self.models.image_refusal(served):
                raise images_refused(cause)
            await asyncio.to_thread(_check_uploads, images)  # a large file would pause every stream
        # A seed of our own is short enough for JavaScript to read exactly and send back.
        chosen = None if body.seed == -1 else body.seed
        seed = secrets.randbits(48) if chosen is None else chosen % 2**63
        job_id = f"{prefix}-{secrets.token_hex(16)}"
        seeded = chosen is not None and isinstance(request, TextRequest)
        job = Job(job_id, served.name, request, seed, self.tenant, int(time.time()), seeded)
        job_without_body = structs.replace(job, request=_without_body(request))
        submission = Submission(
            job.id,
            served.queue,
            UNBATCHED + job.tenant if isinstance(request, TokenizeRequest) else job.tenant,
            wire.encode(job),
            wire.encode(formatter),
            deadline=settings.job_timeout,
            idle_timeout=settings.job_timeout if body.background else settings.resume_window,
            result_ttl=settings.result_ttl
            if body.background or keep_result
            else settings.resume_window,
            job_without_body=wire.encode(job_without_body),
            prefixes=prefix_hashes(job),
        )
        observe = self.metrics.observer(job_without_body)
        await self._enqueue(job, submission)
        logger.info("job accepted", extra=about(job, background=body.background))
        self.metrics.accepted.labels(served.name).inc()
        if body.background:
            headers = {"location": f"/v1/jobs/{job.id}", "x-request-id": job.id}
            return JsonResponse(describe(job, "queued"), 202, headers)
        return JobResponse(
            self.broker,
            job_without_body,
            formatter,
            body.stream,
            settings.keep_alive,
            observe=observe,
            keep_result=keep_result,
        )

    def stored_bytes_limit(self) -> int:
        if self.settings.max_stored_mb:
            return self.settings.max_stored_mb << 20
        return self.broker.memory.limit // 4 or DEFAULT_STORED_BYTES

    async def _enqueue(self, job: Job, submission: Submission) -> None:
        limit = self.stored_bytes_limit()
        if submission.size() > limit:
            message = (
                f"The request needs {submission.size() / 2**20:.1f} MB, and a key may store "
                f"{limit / 2**20:.1f} MB (--max-stored-mb). Send a smaller one."
            )
            raise RequestError(message, status=413)
        # The second half is for the results of the jobs that were accepted into the first.
        quota = Quota(self.settings.max_queue, limit, 2 * limit)
        admission = await self.broker.submit(submission, quota)
        if admission != "queued":
            self.metrics.refused.labels(job.model, admission).inc()
            raise _refusal(admission, quota)


def _prompt_images(request: Request) -> list[bytes]:
    prompts = request.prompts if isinstance(request, TextRequest) else []
    prompts = [request.prompt] if isinstance(request, TokenizeRequest) else prompts
    return [file for each in prompts if isinstance(each, Chat) for file in each.images.values()]


def _check_uploads(images: list[bytes]) -> None:
    for number, file in enumerate(images, 1):
        check_upload(file, "messages", f"Image {number} of the prompt")


def _refusal(admission: Admission, quota: Quota) -> RequestError:
    if admission == "queue_full":
        message = f"{quota.waiting} of your jobs are already waiting. Try again shortly."
    elif admission == "quota_exceeded":
        message = (
            "This job would take your stored requests and results past "
            f"{quota.admitted_bytes / 2**20:.1f} MB (--max-stored-mb). "
            "Try again when your jobs have ended, or delete those that have."
        )
    else:
        message = "The job store is full. Try again shortly."
    return RequestError(message, code=admission, status=503 if admission == "store_full" else 429)


def _without_body(value: Any) -> Any:
    """A request's numbers and names, which is all that a formatter sees of it."""
    if isinstance(value, Struct):
        fields = structs.asdict(value)
        return structs.replace(value, **{name: _without_body(v) for name, v in fields.items()})
    if isinstance(value, tuple):
        return tuple(map(_without_body, value))
    if isinstance(value, str):
        return value if len(value) <= MAX_NAME else ""
    return type(value)() if isinstance(value, bytes | list | dict) else value


def describe(job: Job, status: str) -> dict[str, object]:
    return {
        "id": job.id,
        "object": "job",
        "model": job.model,
        "created": job.created,
        "status": status,
    }


async def _tenant_submitter(request: HttpRequest) -> JobSubmitter:
    return replace(request.app.state.submitter, tenant=request.state.tenant)


TenantSubmitter = Annotated[JobSubmitter, Depends(_tenant_submitter)]
