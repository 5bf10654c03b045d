"""The processes of a tensor parallel worker. They are one worker: if any ends, all do."""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist

from latentgate import logs
from latentgate.worker.process import end_with_parent
from latentgate_models.contract import LoadError
from latentgate_models.loader.hub import forbid_hub_kernels

logger = logging.getLogger(__name__)

Load = Callable[[], Any]  # one rank's `TextEngine`
REPORT_DELAY = 10  # seconds. Most refusals are every rank's, and the first rank states them.


class Ranks:
    """Starts all ranks but the first, which loads its own engine within the `with` block."""

    def __init__(self, loads: Sequence[Load], backend: str) -> None:
        self._folder, self._closed = TemporaryDirectory(prefix="latentgate-"), False
        self._join = partial(_join, backend, f"file://{self._folder.name}/store", len(loads))
        self._pipes: list[Connection] = []
        self._processes = []
        context = multiprocessing.get_context("spawn")
        for rank, load in enumerate(loads[1:], 1):
            steps, pipe = context.Pipe(duplex=False)
            arguments = rank, self._join, load, steps
            self._processes.append(context.Process(target=_follow, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(pipe)
        threading.Thread(target=self._end_with_any, daemon=True).start()

    def __enter__(self) -> "Ranks":
        self._join(0)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._close()

    @contextmanager
    def running(self, step: object) -> Iterator[None]:
        try:
            message = pickle.dumps(step)
            for pipe in self._pipes:
                pipe.send_bytes(message)
            yield
        except Exception:  # the ranks are now at different collectives, for good
            logger.exception("a tensor parallel step failed")
            self._exit()

    def _end_with_any(self) -> None:
        ended = wait([process.sentinel for process in self._processes])
        if not self._closed and threading.main_thread().is_alive():
            ranks = [i for i, each in enumerate(self._processes, 1) if each.sentinel in ended]
            logger.error("rank %d has ended, so the worker ends", ranks[0])
            self._exit()

    def _close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()
        self._folder.cleanup()

    def _exit(self) -> None:
        """The main thread may wait in a collective for ever. Leases run out, as after a crash."""
        self._close()
        os._exit(1)


def _join(backend: str, store: str, ranks: int, rank: int) -> None:
    for library in "GLOO", "NCCL":  # the ranks share a host, so no port is opened to others
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group(backend, store, world_size=ranks, rank=rank)


def _follow(rank: int, join: Callable[[int], None], load: Load, steps: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    logs.configure()
    logging.disable(logging.WARNING)  # the first rank says the same
    forbid_hub_kernels()
    join(rank)
    try:
        runner = load().runner
    except LoadError as error:
        steps.poll(REPORT_DELAY)
        logger.error("rank %d did not load: %s", rank, error)
        sys.exit(1)
    with suppress(EOFError):
        while True:
            runner.forward(pickle.loads(steps.recv_bytes()))
