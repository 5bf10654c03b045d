"""Keeps one worker process alive for each model of `serve`."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from threading import Event, Lock, Thread
from typing import Self

from latentgate import logs
from latentgate.broker.transport import Transport
from latentgate.settings import ServeSettings
from latentgate.worker.engines import load_engine
from latentgate.worker.process import serve_engine
from latentgate_models.contract import LoadError

logger = logging.getLogger(__name__)

Connect = Callable[[], Transport]


class Supervisor:
    """If a model has never loaded, retrying is no use: it sets `failure` and calls `give_up`."""

    def __init__(
        self, settings: ServeSettings, connect: Connect, give_up: Callable[[], None]
    ) -> None:
        self.failure: str | None = None
        self._settings, self._connect, self._give_up = settings, connect, give_up
        self._processes: dict[str, BaseProcess] = {}
        self._stopping, self._starting = Event(), Lock()

    def __enter__(self) -> Self:
        for model in dict.fromkeys(self._settings.model):
            Thread(target=self._keep, args=[model], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._stopping.set()
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join(10)
            process.kill()

    def _keep(self, model: str) -> None:
        context, has_loaded = multiprocessing.get_context("spawn"), False
        while True:
            verdict, report = context.Pipe(duplex=False)
            with self._starting, report:
                if self._stopping.is_set():
                    return
                process = context.Process(
                    target=_work, args=[model, self._settings, self._connect, report]
                )
                process.start()
                self._processes[model] = process
            try:
                failure = verdict.recv()
            except EOFError:
                failure = f"the worker for {model} died while loading; is there enough memory?"
            has_loaded |= failure is None
            process.join()
            if self._stopping.is_set():
                return
            if not has_loaded:
                self.failure = failure
                self._give_up()
                return
            logger.warning("restarting the worker for %s (exit code %s)", model, process.exitcode)
            self._stopping.wait(5 if failure else 0)


def _work(model: str, settings: ServeSettings, connect: Connect, report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, open streams still need us
    Thread(target=_end_with_parent, daemon=True).start()
    logs.configure()
    try:
        engine = load_engine(model, settings)
    except LoadError as error:
        report.send(str(error))
        sys.exit(1)
    serve_engine(engine, model, connect(), ready=lambda: report.send(None))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
