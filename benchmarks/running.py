"""What the benchmarks share."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from tests.processes import SMOL, Cluster, Server


@contextmanager
def temporary_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster


def run_parts(*parts: Callable[[Cluster], None]) -> None:
    """Runs those that the command line names, or else all, each with processes of its own."""
    for part in parts:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with temporary_cluster() as cluster:
                part(cluster)


def serve(cluster: Cluster, *arguments: object, model: object = SMOL) -> Server:
    """Through a Redis of its own."""
    return cluster.serve("--model", model, "--redis-url", cluster.redis().url, *arguments)


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def in_turn(cases: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Each case's median seconds. They take turns, so that a slow minute is shared."""
    times = [[timed(case)[1] for case in cases.values()] for _ in range(rounds)]
    return dict(zip(cases, map(median, zip(*times, strict=True)), strict=True))


def ask(server: Server, path: str, interface: str, body: dict[str, Any], **options: Any) -> None:
    """Returns when the result is here. `interface` is whole, stream or background."""
    options["data" if options else "json"] = body | {interface: True}
    response = server.http.post(path, **options).raise_for_status()
    if interface == "background":
        response = server.http.get(f"{response.headers['location']}/events").raise_for_status()
    assert b'data: {"error"' not in response.content


def worker_of(server: Server) -> psutil.Process:
    return max(psutil.Process(server.popen.pid).children(), key=lambda p: p.memory_info().rss)


def peak_mb(pid: int) -> int:
    """The most memory that a process has had."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
