"""Where every endpoint hands in its work: a request becomes a queued job and a response."""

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
from latentgate.broker.dispatcher import Dispatcher
from latentgate.broker.transport import LIGHT, Ticket
from latentgate.gateway.catalog import Catalog
from latentgate.gateway.delivery import Delivery
from latentgate.gateway.errors import Error
from latentgate.gateway.json import Body, JsonResponse
from latentgate.gateway.metrics import Metrics
from latentgate.gateway.reply import Reply
from latentgate.logs import about
from latentgate.settings import HttpSettings
from latentgate_models.contract import Job, Request, RequestError
from latentgate_models.contract.image import ImageRequest
from latentgate_models.contract.text import TokenizeRequest

logger = logging.getLogger(__name__)


class Generation(Body):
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
OTHER_FORMS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    202: {"model": JobState, "description": "With `background`."},
}


@dataclass(frozen=True)
class Desk:
    settings: HttpSettings
    dispatcher: Dispatcher
    catalog: Catalog
    metrics: Metrics
    tenant: str = ""

    async def submit(
        self, prefix: str, body: Generation, request: Request, reply: Reply, keep: bool = False
    ) -> Response:
        """`prefix` starts the job's id. `keep` stores its result as long as a background job's."""
        settings = self.settings
        kind = "image" if isinstance(request, ImageRequest) else "text"
        listing = await self.catalog.find(body.model, kind)
        # A seed of our own is short enough for JavaScript to read exactly and send back.
        seed = secrets.randbits(48) if body.seed in (None, -1) else body.seed % 2**63
        job_id = f"{prefix}-{secrets.token_hex(16)}"
        job = Job(job_id, listing.name, request, seed, self.tenant, int(time.time()))
        ticket = Ticket(
            job.id,
            listing.queue,
            LIGHT + job.tenant if isinstance(request, TokenizeRequest) else job.tenant,
            wire.encode(job),
            wire.encode(reply),
            deadline=settings.job_timeout,
            patience=settings.job_timeout if body.background else settings.resume_window,
            keep=settings.result_ttl if body.background or keep else settings.resume_window,
            outline=_outline(job),
        )
        observe = self.metrics.observer(job)
        if not await self.dispatcher.submit(ticket, settings.max_queue):
            message = f"{settings.max_queue} of your jobs are already waiting. Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        logger.info("job accepted", extra=about(job, background=body.background))
        self.metrics.accepted.labels(listing.name).inc()
        if body.background:
            headers = {"location": f"/v1/jobs/{job.id}", "x-request-id": job.id}
            return JsonResponse(describe(job, "queued"), 202, headers)
        return Delivery(
            self.dispatcher, job, reply, body.stream, settings.keep_alive, None, observe
        )


def _outline(job: Job) -> str:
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


async def _callers_desk(request: HttpRequest) -> Desk:
    return replace(request.app.state.desk, tenant=request.state.tenant)


CallersDesk = Annotated[Desk, Depends(_callers_desk)]
