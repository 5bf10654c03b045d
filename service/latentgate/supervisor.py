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
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from threading import Event, Lock, Thread
from time import sleep
from typing import NamedTuple, Self

from latentgate import logs
from latentgate.broker.health import HEARTBEAT_INTERVAL
from latentgate.broker.transport import Transport
from latentgate.settings import ServeSettings
from latentgate.worker.engines import load_engine
from latentgate.worker.faults import short_of_memory
from latentgate.worker.loop import Worker
from latentgate.worker.process import end_with_parent, serve_engine
from latentgate_models import cgroup
from latentgate_models.contract import LoadError
from latentgate_models.loader.hub import forbid_hub_kernels

logger = logging.getLogger(__name__)

Connect = Callable[[], Transport]

FROZEN_AFTER = 30  # seconds without a report. Its jobs have long gone to any other worker.
EXIT_TIMEOUT = 10  # seconds


class Placement(NamedTuple):
    model: str
    device: str
    memory_fraction: float = 1.0  # of a GPU's memory


def placements(models: list[str], device: str, group: int = 1) -> list[Placement]:
    """Models take the GPUs in turn, `group` at a time. They share only if there are too few."""
    if device in ("auto", "cuda"):
        devices = [f"cuda:{index * group}" for index in range(count_gpus() // group)] or [device]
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
        models, settings = list(dict.fromkeys(self._settings.model)), self._settings
        for placement in placements(models, settings.device, settings.tensor_parallel):
            Thread(target=self._supervise, args=[placement], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._stopping.set()
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join(EXIT_TIMEOUT)
            process.kill()

    def _supervise(self, placement: Placement) -> None:
        context, model, has_loaded = multiprocessing.get_context("spawn"), placement.model, False
        while True:
            reports, report = context.Pipe(duplex=False)
            with self._starting, report:
                if self._stopping.is_set():
                    return
                process = context.Process(
                    target=_run_worker, args=[placement, self._settings, self._connect, report]
                )
                process.start()
                self._processes[placement] = process
            failure = self._wait_for_exit(process, reports, model)
            has_loaded |= failure is None
            if self._stopping.is_set():
                return
            if not has_loaded:
                self.failure = failure
                self._give_up()
                return
            logger.warning("restarting the worker for %s (exit code %s)", model, process.exitcode)
            self._stopping.wait(5 if failure else 0)

    def _wait_for_exit(self, process: BaseProcess, reports: Connection, model: str) -> str | None:
        """Kills a worker that hangs. Returns why its model did not load, if it did not."""
        oom_kills = cgroup.oom_kills()
        try:
            failure = reports.recv()
        except EOFError:
            process.join()
            cause = _cause_of_death(process.exitcode or 0, cgroup.oom_kills() > oom_kills)
            return f"the worker for {model} died while loading{cause}"
        if not failure and (symptom := _watch(reports, self._settings.stall_timeout)):
            logger.error("killing the worker for %s, which %s", model, symptom)
            process.kill()
        process.join(EXIT_TIMEOUT)
        process.kill()
        process.join()
        return failure


def _watch(reports: Connection, stall_timeout: float) -> str | None:
    """Returns when the worker ends, or with what is wrong with it."""
    missed = 0  # counted, not timed, in case this process was suspended too
    with suppress(EOFError):
        while (silence := missed * HEARTBEAT_INTERVAL) < min(stall_timeout, FROZEN_AFTER):
            missed = 0 if reports.poll(HEARTBEAT_INTERVAL) else missed + 1
            if not missed and reports.recv() > stall_timeout:
                return f"has spent over {stall_timeout:g} s on one step, or on preparing one job"
        return f"has been frozen for {silence:g} s"
    return None


def _cause_of_death(exit_code: int, oom_killer_ran: bool) -> str:
    if exit_code == -signal.SIGKILL and oom_killer_ran:
        return ": the system killed it for want of memory. Free some, or choose a smaller model."
    if exit_code < 0:
        return f", of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f", with exit code {exit_code}; its error is above"


def _run_worker(
    placement: Placement, settings: ServeSettings, connect: Connect, report: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, open streams still need us
    end_with_parent()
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
        serve_engine(
            engine,
            settings.served_name(placement.model),
            connect(),
            partial(_start_reporting, report),
        )
    atexit.register(os._exit, 0)  # tearing Triton down would only print warnings of leaks


def _start_reporting(report: Connection, worker: Worker) -> None:
    def report_forever() -> None:
        with suppress(OSError):  # the supervisor is gone
            while True:
                report.send(worker.stalled_for())
                sleep(HEARTBEAT_INTERVAL)

    report.send(None)  # the model has loaded
    Thread(target=report_forever, daemon=True).start()
