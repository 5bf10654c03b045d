"""What `serve`, `gateway` and `worker` start."""

import asyncio
import logging
import math
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import cast
from urllib.parse import quote, urlsplit

import uvicorn
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector
from pydantic import SecretStr

from latentgate.broker.local import LocalTransport
from latentgate.broker.redis import RedisTransport
from latentgate.broker.transport import Transport, UnavailableError
from latentgate.settings import GatewaySettings, HttpSettings, ServeSettings, WorkerSettings
from latentgate.supervisor import Connect, Supervisor
from latentgate.worker.engines import load_engine
from latentgate.worker.faults import short_of_memory
from latentgate.worker.probes import Probes
from latentgate.worker.process import exit_on_sigterm, serve_engine
from latentgate_models.loader.hub import forbid_hub_kernels

logger = logging.getLogger(__name__)


class LaunchError(Exception):
    """The message is one line for the operator."""


def serve(settings: ServeSettings) -> None:
    connect: Connect
    if settings.redis_url:
        connect = _redis(settings.redis_url, settings.redis_password)
        transport = connect()
    else:
        transport = local = LocalTransport()
        connect = local.serve()
    with _workers_metrics() as registry:
        names = list(map(settings.served_name, settings.model))
        server, listeners = _gateway(settings, transport, names, names, registry)
        give_up = partial(setattr, server, "should_exit", True)
        with Supervisor(settings, connect, give_up) as workers:
            server.run(listeners)
    if workers.failure:
        raise LaunchError(workers.failure)


def gateway(settings: GatewaySettings) -> None:
    connect = _redis(settings.redis_url, settings.redis_password)
    server, listeners = _gateway(settings, connect(), settings.model, [], CollectorRegistry())
    server.run(listeners)


def worker(settings: WorkerSettings) -> None:
    exit_on_sigterm()  # even while loading: a container's first process would ignore the signal
    connect = _redis(settings.redis_url, settings.redis_password)
    probes = Probes(settings.stall_timeout)
    if settings.metrics_port:
        with _listening(settings.host, "--metrics-port") as family:
            probes.listen(settings.host, settings.metrics_port, family)
    forbid_hub_kernels()
    logger.info("loading %s", settings.model)
    with short_of_memory(settings.model):
        engine = load_engine(settings.model, settings)
    serve_engine(engine, settings.served_name(settings.model), connect(), probes.attach)


def _redis(url: SecretStr, password: SecretStr | None) -> Connect:
    try:
        connect = partial(RedisTransport, _with_password(url.get_secret_value(), password))
        transport = connect()
        transport.workers()
        policy = transport.eviction_policy()
    except (ValueError, TypeError):  # its message could quote a piece of the password
        raise LaunchError(
            "--redis-url should look like redis://:password@host:6379 or "
            "redis+sentinel://:password@host:26379/name, "
            "with the password percent-encoded or in --redis-password"
        ) from None
    except UnavailableError as error:
        raise LaunchError(f"{error} Check --redis-url, and that Redis is 7 or newer.") from None
    if policy:
        raise LaunchError(
            f"Redis's maxmemory-policy is {policy}, which would drop jobs. Set it to noeviction."
        )
    return connect


def _with_password(url: str, password: SecretStr | None) -> str:
    if not password:
        return url
    parts = urlsplit(url)
    login = f"{parts.username or ''}:{quote(password.get_secret_value(), safe='')}"
    return parts._replace(netloc=f"{login}@{parts.netloc.rpartition('@')[2]}").geturl()


@contextmanager
def _workers_metrics() -> Iterator[CollectorRegistry]:
    """Processes started within keep their metrics in files, and the registry reads those."""
    registry = CollectorRegistry()
    with TemporaryDirectory(prefix="latentgate-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        MultiProcessCollector(registry, folder)
        yield registry


@contextmanager
def _listening(host: str, flag: str) -> Iterator[socket.AddressFamily]:
    try:
        yield socket.AF_INET6 if ":" in host else socket.AF_INET
    except OSError as error:
        raise LaunchError(
            f"cannot listen: {error.strerror}. Choose another {flag} or --host."
        ) from None


def _gateway(
    settings: HttpSettings,
    transport: Transport,
    models: list[str],
    needed: list[str],
    registry: CollectorRegistry,
) -> tuple[uvicorn.Server, list[socket.socket]]:
    from latentgate.gateway.app import create_app  # workers import this module, and need no HTTP
    from latentgate.gateway.connection import LimitedConnection

    def listen(port: int, flag: str) -> socket.socket:
        with _listening(settings.host, flag) as family:
            listener = socket.create_server((settings.host, port), family=family, backlog=4096)
        # Were the kernel to buffer megabytes, a slow reader would look like one that has stopped.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 << 10)
        return listener

    with suppress(ValueError):  # macOS refuses its own hard limit
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the usual soft limit is 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    listeners = [listen(settings.port, "--port")]
    if settings.metrics_port:
        listeners.append(listen(settings.metrics_port, "--metrics-port"))
    logger.info("listening on http://%s:%d", *listeners[0].getsockname()[:2])
    exit_on_sigterm()  # uvicorn finishes open streams and then raises the signal again
    connection = partial(
        LimitedConnection, client_timeout=settings.client_timeout, read_timeout=settings.job_timeout
    )
    config = uvicorn.Config(
        create_app(settings, transport, models, needed, registry),
        log_config=None,
        access_log=False,
        backlog=4096,
        http=cast(type[asyncio.Protocol], connection),
        ws="none",
        timeout_keep_alive=math.ceil(settings.client_timeout),
        # No stream outlasts its job, so this cuts only a client that reads far behind.
        timeout_graceful_shutdown=math.ceil(settings.job_timeout + settings.client_timeout),
    )
    return uvicorn.Server(config), listeners
