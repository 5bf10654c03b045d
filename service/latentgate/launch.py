"""What `serve`, `gateway` and `worker` start."""

import logging
import signal
import socket
import sys
from functools import partial

import uvicorn
from pydantic import SecretStr

from latentgate.broker.local import LocalTransport
from latentgate.broker.redis import RedisTransport
from latentgate.broker.transport import Transport, UnavailableError
from latentgate.settings import GatewaySettings, HttpSettings, ServeSettings, WorkerSettings
from latentgate.supervisor import Connect, Supervisor
from latentgate.worker.engines import load_engine
from latentgate.worker.process import serve_engine

logger = logging.getLogger(__name__)


class LaunchError(Exception):
    """The message is one line for the operator."""


def serve(settings: ServeSettings) -> None:
    connect: Connect
    if settings.redis_url:
        transport = _redis(settings.redis_url)
        connect = partial(RedisTransport, settings.redis_url.get_secret_value())
    else:
        transport = local = LocalTransport()
        connect = local.share()
    server, listener = _gateway(settings, transport, settings.model, needed=settings.model)
    with Supervisor(settings, connect, partial(setattr, server, "should_exit", True)) as workers:
        server.run([listener])
    if workers.failure:
        raise LaunchError(workers.failure)


def gateway(settings: GatewaySettings) -> None:
    server, listener = _gateway(settings, _redis(settings.redis_url), settings.model, needed=[])
    server.run([listener])


def worker(settings: WorkerSettings) -> None:
    transport = _redis(settings.redis_url)
    serve_engine(load_engine(settings.model, settings), settings.model, transport)


def _redis(url: SecretStr) -> Transport:
    try:
        transport = RedisTransport(url.get_secret_value())
        transport.workers()
    except (ValueError, TypeError):  # its message could quote a piece of the password
        raise LaunchError(
            "--redis-url should look like redis://:password@host:6379, "
            "with the password percent-encoded"
        ) from None
    except UnavailableError as error:
        raise LaunchError(f"{error} Check --redis-url.") from None
    return transport


def _gateway(
    settings: HttpSettings, transport: Transport, models: list[str], needed: list[str]
) -> tuple[uvicorn.Server, socket.socket]:
    from latentgate.gateway.app import create_app  # workers import this module, and need no HTTP

    address = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise LaunchError(
            f"cannot listen: {error.strerror}. Choose another --port or --host."
        ) from None
    logger.info("listening on http://%s:%d", *listener.getsockname()[:2])
    # uvicorn finishes open streams on SIGTERM and then raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app = create_app(settings, transport, models, needed)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        backlog=4096,
        timeout_keep_alive=75,  # outlast proxies' and clients' idle connections
    )
    return uvicorn.Server(config), listener
