"""A worker's only port: `/metrics`, `/health` and `/ready`."""

import socket
from collections.abc import Iterable
from threading import Thread
from time import monotonic
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from latentgate.broker.health import Health
from latentgate.worker.metrics import WorkerMetrics


class Probes:
    def __init__(self, stall_timeout: float) -> None:
        self._metrics: WorkerMetrics | None = None  # until the model has loaded
        self._broker: Health | None = None
        self._stall_timeout = stall_timeout
        self._metrics_app = make_wsgi_app()

    def listen(self, host: str, port: int, family: socket.AddressFamily) -> None:
        class Server(ThreadingWSGIServer):
            address_family = family

        server = make_server(host, port, self._answer, Server, _Unlogged)
        Thread(target=server.serve_forever, daemon=True).start()

    def attach(self, metrics: WorkerMetrics, broker: Health) -> None:
        self._metrics, self._broker = metrics, broker

    def _answer(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        match request["PATH_INFO"]:
            case "/metrics":
                return self._metrics_app(request, respond)
            case "/health":
                status = self._stalled() or "200 OK"
            case "/ready":
                status = self._stalled() or self._unready() or "200 OK"
            case _:
                status = "404 Not Found"
        respond(status, [("content-type", "text/plain")])
        return [status.encode()]

    def _stalled(self) -> str | None:
        """Leases are renewed from another thread, so only a restart frees a stuck step's jobs."""
        stalled = self._metrics and monotonic() - self._metrics.last_iteration > self._stall_timeout
        return "503 Stalled" if stalled else None

    def _unready(self) -> str | None:
        if not self._broker:
            return "503 Loading"
        return None if self._broker.up else "503 No Redis"


class _Unlogged(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass
