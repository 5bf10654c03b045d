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


class WorkerLoad(TypedDict):
    name: str
    running: int
    capacity: int
    revision: str | None


class Pool(TypedDict):
    model: str
    kind: Literal["text", "image"] | None
    adapters: list[str]
    waiting: int
    running: int
    workers: list[WorkerLoad]


class Status(TypedDict):
    pools: list[Pool]


def _queues(desk: Desk) -> list[Listing]:
    return [each for each in desk.catalog.listings().values() if each.name == each.queue]


async def _pool(desk: Desk, listing: Listing) -> Pool:
    waiting, running = await desk.dispatcher.backlog(listing.queue)
    workers = sorted(desk.dispatcher.workers, key=lambda each: each.worker)
    return Pool(
        model=listing.name,
        kind=listing.card.kind if listing.card else None,
        adapters=list(listing.card.adapters) if listing.card else [],
        waiting=waiting,
        running=running,
        workers=[
            WorkerLoad(
                name=each.worker,
                running=each.running,
                capacity=each.card.capacity,
                revision=each.card.revision,
            )
            for each in workers
            if each.model == listing.queue
        ],
    )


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


@router.get("/v1/status")
async def pools(desk: CallersDesk) -> Status:
    """Each model's queue over all keys, and its workers as of their last heartbeat."""
    await desk.dispatcher.refresh_workers()
    return Status(pools=[await _pool(desk, listing) for listing in _queues(desk)])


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
    desk.metrics.broker_up.set(desk.dispatcher.health.up)
    with suppress(UnavailableError):
        for listing in _queues(desk):
            pool = await _pool(desk, listing)
            desk.metrics.workers.labels(listing.name).set(len(pool["workers"]))
            desk.metrics.jobs.labels(listing.name, "waiting").set(pool["waiting"])
            desk.metrics.jobs.labels(listing.name, "running").set(pool["running"])
    return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)
