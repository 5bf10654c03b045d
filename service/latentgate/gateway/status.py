"""What the server has, and how it is doing."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from typing_extensions import TypedDict

from latentgate.broker.transport import UnavailableError
from latentgate.gateway.catalog import Listing
from latentgate.gateway.desk import CallersDesk, Desk
from latentgate_models.contract import RequestError

router = APIRouter(tags=["status"])


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: Literal["text", "image"] | None
    max_model_len: int | None
    workers: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


def _model(desk: Desk, listing: Listing) -> Model:
    card = listing.card
    return Model(
        id=listing.name,
        object="model",
        created=0,
        owned_by="latentgate",
        kind=card.kind if card else None,
        max_model_len=card.context_length if card else None,
        workers=sum(worker.model == listing.queue for worker in desk.dispatcher.workers),
    )


@router.get("/v1/models")
async def list_models(desk: CallersDesk) -> ModelList:
    """`kind` and `max_model_len`, the context length, are null until a worker has been seen."""
    await desk.dispatcher.refresh_workers()
    return ModelList(
        object="list", data=[_model(desk, m) for m in desk.catalog.listings().values()]
    )


@router.get("/v1/models/{name:path}")
async def retrieve_model(desk: CallersDesk, name: str) -> Model:
    return _model(desk, await desk.catalog.find(name))


@router.get("/health")
async def health() -> dict[str, str]:
    """200 while this process runs."""
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """200 when the broker answers and, under `serve`, every model is loaded."""
    dispatcher = request.app.state.desk.dispatcher
    await dispatcher.refresh_workers()
    if missing := set(request.app.state.needed) - {worker.model for worker in dispatcher.workers}:
        raise RequestError(f"{len(missing)} of the models are still loading.", None, "loading", 503)
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(desk: CallersDesk) -> Response:
    """Prometheus' text format."""
    for listing in list(desk.catalog.listings().values()):
        if listing.name == listing.queue:
            desk.metrics.workers.labels(listing.name).set(_model(desk, listing)["workers"])
            with suppress(UnavailableError):
                waiting, running = await desk.dispatcher.backlog(listing.queue)
                desk.metrics.jobs.labels(listing.name, "waiting").set(waiting)
                desk.metrics.jobs.labels(listing.name, "running").set(running)
    return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)
