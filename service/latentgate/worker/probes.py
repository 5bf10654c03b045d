"""A worker's only port: `/metrics`, `/health` and `/ready`."""

import socket
from collections.abc import Iterable
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from latentgate.worker.loop import Worker


class Probes:
    def __init__(self, stall_timeout: float) -> None:
        self._worker: Worker | None = None  # until the model has loaded
        self._stall_timeout = stall_timeout
        self._metrics_app = make_wsgi_app()

    def listen(self, host: str, port: int, family: socket.AddressFamily) -> None:
        class Server(ThreadingWSGIServer):
            address_family = family

        server = make_server(host, port, self._answer, Server, _Unlogged)
        Thread(target=server.serve_forever, daemon=True).start()

    def attach(self, worker: Worker) -> None:
        self._worker = worker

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
        stalled = self._worker and self._worker.stalled_for() > self._stall_timeout
        return "503 Stalled" if stalled else None

    def _unready(self) -> str | None:
        if not self._worker:
            return "503 Loading"
        return None if self._worker.health.up else "503 No Redis"


class _Unlogged(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass
