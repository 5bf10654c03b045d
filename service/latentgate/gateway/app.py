"""Puts the gateway together."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from starlette.middleware.cors import CORSMiddleware

from latentgate import allocator
from latentgate.broker.gateway_client import GatewayClient
from latentgate.broker.transport import Transport
from latentgate.gateway import errors, playground
from latentgate.gateway.api import chat, completions, jobs, pooling, status, tokenize
from latentgate.gateway.api.anthropic import routes as anthropic
from latentgate.gateway.api.images import routes as images
from latentgate.gateway.api.responses import routes as responses
from latentgate.gateway.json import JsonResponse
from latentgate.gateway.metrics import GatewayMetrics
from latentgate.gateway.middleware.auth import AuthMiddleware
from latentgate.gateway.middleware.body import BodyMiddleware
from latentgate.gateway.middleware.metrics import MetricsMiddleware
from latentgate.gateway.model_registry import ModelRegistry
from latentgate.gateway.submit import JobSubmitter
from latentgate.settings import HttpSettings


def create_app(
    settings: HttpSettings,
    transport: Transport,
    models: list[str],
    needed: list[str],
    registry: CollectorRegistry,
) -> FastAPI:
    """Jobs for `models` queue even with no worker. `/ready` waits for a worker of each `needed`."""
    broker, metrics = GatewayClient(transport), GatewayMetrics(registry)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(broker.run())
        task.add_done_callback(_die_with)
        allocator.freeze()
        yield
        task.cancel()

    app = FastAPI(
        title="latentgate",
        summary="Text and image models behind OpenAI's API.",
        version=version("latentgate"),
        lifespan=lifespan,
        docs_url=None,  # the playground serves it, with no CDN
        redoc_url=None,
        default_response_class=JsonResponse,
        responses=errors.DOCUMENTED,
    )
    app.state.submitter = JobSubmitter(settings, broker, ModelRegistry(broker, models), metrics)
    app.state.needed = needed
    for module in (
        chat,
        completions,
        responses,
        anthropic,
        tokenize,
        pooling,
        images,
        jobs,
        status,
        playground,
    ):
        app.include_router(module.router)
    errors.install(app)
    app.add_middleware(BodyMiddleware, max_body_mb=settings.max_body_mb)
    app.add_middleware(AuthMiddleware, settings=settings)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    if settings.api_key:  # a browser never adds a bearer key by itself, so any page may try
        app.add_middleware(
            CORSMiddleware,
            allow_origins=["*"],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def _die_with(task: asyncio.Task[None]) -> None:
    """Without its broker client a gateway would look healthy and deliver nothing."""
    if not task.cancelled():
        task.print_stack()
        os.kill(os.getpid(), signal.SIGKILL)
