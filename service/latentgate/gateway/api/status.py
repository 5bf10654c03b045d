"""What the server has, and how it is doing."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from typing_extensions import TypedDict

from latentgate.broker.transport import UnavailableError
from latentgate.gateway.model_registry import ServedModel
from latentgate.gateway.submit import JobSubmitter, TenantSubmitter
from latentgate_models.contract import ModelKind, RequestError

router = APIRouter(tags=["status"])


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: ModelKind | None
    input_modalities: list[str]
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
    kind: ModelKind | None
    input_modalities: list[str]
    adapters: list[str]
    waiting: int
    running: int
    workers: list[WorkerLoad]


class Status(TypedDict):
    pools: list[Pool]


def _queues(submitter: JobSubmitter) -> list[ServedModel]:
    return [each for each in submitter.models.served_models().values() if each.name == each.queue]


def _input_modalities(submitter: JobSubmitter, served: ServedModel) -> list[str]:
    """Of its prompts."""
    reads_images = served.model_info and not submitter.models.image_refusal(served)
    return ["text", "image"] if reads_images else ["text"]


async def _pool(submitter: JobSubmitter, served: ServedModel) -> Pool:
    waiting, running = await submitter.broker.backlog(served.queue)
    workers = sorted(submitter.broker.workers, key=lambda each: each.worker)
    return Pool(
        model=served.name,
        kind=served.model_info.kind if served.model_info else None,
        input_modalities=_input_modalities(submitter, served),
        adapters=[
            name
            for name, each in submitter.models.served_models().items()
            if name != each.queue == served.queue
        ],
        waiting=waiting,
        running=running,
        workers=[
            WorkerLoad(
                name=each.worker,
                running=each.running,
                capacity=each.model_info.capacity,
                revision=each.model_info.revision,
            )
            for each in workers
            if each.model == served.queue
        ],
    )


def _model(submitter: JobSubmitter, served: ServedModel) -> Model:
    model_info = served.model_info
    return Model(
        id=served.name,
        object="model",
        created=0,
        owned_by="latentgate",
        kind=model_info.kind if model_info else None,
        input_modalities=_input_modalities(submitter, served),
        max_model_len=model_info.context_length if model_info else None,
        workers=sum(worker.model == served.queue for worker in submitter.broker.workers),
    )


@router.get("/v1/models")
async def list_models(submitter: TenantSubmitter) -> ModelList:
    """`kind` and `max_model_len`, the context length, are null until a worker has been seen."""
    await submitter.broker.refresh_workers()
    return ModelList(
        object="list",
        data=[_model(submitter, m) for m in submitter.models.served_models().values()],
    )


@router.get("/v1/models/{name:path}")
async def retrieve_model(submitter: TenantSubmitter, name: str) -> Model:
    return _model(submitter, await submitter.models.find(name))


@router.get("/v1/status")
async def pools(submitter: TenantSubmitter) -> Status:
    """Each model's queue over all keys, and its workers as of their last heartbeat."""
    await submitter.broker.refresh_workers()
    return Status(pools=[await _pool(submitter, served) for served in _queues(submitter)])


@router.get("/health")
async def health() -> dict[str, str]:
    """200 while this process runs."""
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """200 when the broker answers and, under `serve`, every model is loaded."""
    broker = request.app.state.submitter.broker
    await broker.refresh_workers()
    if missing := set(request.app.state.needed) - {worker.model for worker in broker.workers}:
        raise RequestError(f"{len(missing)} of the models are still loading.", None, "loading", 503)
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(submitter: TenantSubmitter) -> Response:
    """Prometheus' text format."""
    submitter.metrics.broker_up.set(submitter.broker.health.up)
    submitter.metrics.store_used.set(submitter.broker.memory.used)
    submitter.metrics.store_limit.set(submitter.broker.memory.limit)
    with suppress(UnavailableError):
        for served in _queues(submitter):
            pool = await _pool(submitter, served)
            submitter.metrics.workers.labels(served.name).set(len(pool["workers"]))
            submitter.metrics.jobs.labels(served.name, "waiting").set(pool["waiting"])
            submitter.metrics.jobs.labels(served.name, "running").set(pool["running"])
    return Response(generate_latest(submitter.metrics.registry), media_type=CONTENT_TYPE_LATEST)
