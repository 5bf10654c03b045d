"""Job submission: every endpoint's request becomes a queued job and a response."""

import logging
import secrets
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Depends, Response
from fastapi import Request as HttpRequest
from msgspec import structs
from pydantic import Field
from typing_extensions import TypedDict

from latentgate.broker import wire
from latentgate.broker.gateway_client import GatewayClient
from latentgate.broker.transport import UNBATCHED, Submission
from latentgate.gateway.errors import Error
from latentgate.gateway.formatter import ResponseFormatter
from latentgate.gateway.json import Body, JsonResponse
from latentgate.gateway.metrics import GatewayMetrics
from latentgate.gateway.model_registry import ModelRegistry
from latentgate.gateway.streaming import JobResponse
from latentgate.logs import about
from latentgate.settings import HttpSettings
from latentgate_models.contract import Job, Request, RequestError
from latentgate_models.contract.image import ImageRequest
from latentgate_models.contract.text import TokenizeRequest

logger = logging.getLogger(__name__)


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
        kind = "image" if isinstance(request, ImageRequest) else "text"
        served = await self.models.find(body.model, kind)
        # A seed of our own is short enough for JavaScript to read exactly and send back.
        seed = secrets.randbits(48) if body.seed in (None, -1) else body.seed % 2**63
        job_id = f"{prefix}-{secrets.token_hex(16)}"
        job = Job(job_id, served.name, request, seed, self.tenant, int(time.time()))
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
            job_without_files=_without_files(job),
        )
        observe = self.metrics.observer(job)
        if not await self.broker.submit(submission, settings.max_queue):
            message = f"{settings.max_queue} of your jobs are already waiting. Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        logger.info("job accepted", extra=about(job, background=body.background))
        self.metrics.accepted.labels(served.name).inc()
        if body.background:
            headers = {"location": f"/v1/jobs/{job.id}", "x-request-id": job.id}
            return JsonResponse(describe(job, "queued"), 202, headers)
        return JobResponse(
            self.broker, job, formatter, body.stream, settings.keep_alive, None, observe
        )


def _without_files(job: Job) -> str:
    """An edit without its files, which every poll would otherwise fetch."""
    if not (isinstance(job.request, ImageRequest) and job.request.image):
        return ""
    request = structs.replace(job.request, image=b"", mask=None)
    return wire.encode(structs.replace(job, request=request))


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
