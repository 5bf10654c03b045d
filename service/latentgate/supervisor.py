"""Keeps the worker processes of `serve` alive: one for each model, and one on every GPU."""

import atexit
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from threading import Event, Lock, Thread
from typing import NamedTuple, Self

from latentgate import logs
from latentgate.broker.transport import Transport
from latentgate.settings import ServeSettings
from latentgate.worker.engines import load_engine
from latentgate.worker.memory import short_of_memory
from latentgate.worker.process import serve_engine
from latentgate_models.contract import LoadError
from latentgate_models.loader.hub import forbid_hub_kernels

logger = logging.getLogger(__name__)

Connect = Callable[[], Transport]


class Placement(NamedTuple):
    model: str
    device: str
    memory_fraction: float = 1.0  # of a GPU's memory


def placements(models: list[str], device: str) -> list[Placement]:
    """Models take the GPUs in turn. They share one only if there are too few."""
    if device in ("auto", "cuda"):
        devices = [f"cuda:{index}" for index in range(count_gpus())] or [device]
    else:
        devices = [device]
    turns = range(max(len(models), len(devices)))
    taken = [devices[turn % len(devices)] for turn in turns]
    return [Placement(models[i % len(models)], taken[i], 1 / taken.count(taken[i])) for i in turns]


def count_gpus() -> int:
    """Asks the driver, since importing torch would cost the gateway seconds and much memory."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    if version("torch").endswith("+cpu") or driver.cuInit(0):
        return 0
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


class Supervisor:
    """If a model has never loaded, retrying is no use: it sets `failure` and calls `give_up`."""

    def __init__(
        self, settings: ServeSettings, connect: Connect, give_up: Callable[[], None]
    ) -> None:
        self.failure: str | None = None
        self._settings, self._connect, self._give_up = settings, connect, give_up
        self._processes: dict[Placement, BaseProcess] = {}
        self._stopping, self._starting = Event(), Lock()

    def __enter__(self) -> Self:
        for placement in placements(
            list(dict.fromkeys(self._settings.model)), self._settings.device
        ):
            Thread(target=self._supervise, args=[placement], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._stopping.set()
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join(10)
            process.kill()

    def _supervise(self, placement: Placement) -> None:
        context, model, has_loaded = multiprocessing.get_context("spawn"), placement.model, False
        while True:
            load_result, report = context.Pipe(duplex=False)
            with self._starting, report:
                if self._stopping.is_set():
                    return
                process = context.Process(
                    target=_run_worker, args=[placement, self._settings, self._connect, report]
                )
                process.start()
                self._processes[placement] = process
            try:
                failure = load_result.recv()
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


def _run_worker(
    placement: Placement, settings: ServeSettings, connect: Connect, report: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, open streams still need us
    Thread(target=_end_with_parent, daemon=True).start()
    logs.configure()
    forbid_hub_kernels()
    try:
        with short_of_memory(placement.model):
            own = settings.model_copy(update={"device": placement.device})
            engine = load_engine(placement.model, own, placement.memory_fraction)
    except LoadError as error:
        report.send(str(error))
        sys.exit(1)
    with suppress(SystemExit):
        serve_engine(engine, placement.model, connect(), ready=lambda: report.send(None))
    atexit.register(os._exit, 0)  # tearing Triton down would only print warnings of leaks


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
