"""Key B's waits while key A floods a gateway, Redis and two workers with each costly input.

python -m benchmarks.neighbours [WORD ...]    only the floods whose names hold a word
"""

import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import psutil

from benchmarks.running import peak_mb, temporary_cluster, timed
from tests import floods
from tests.processes import SMOL, Process, Server

AS_B = {"headers": {"authorization": "Bearer b"}}
ROUNDS = 2

# name -> (makes the request, callers that each send it again as soon as it is answered)
FLOODS: dict[str, tuple[Callable[[], dict[str, Any]], int]] = {
    "n: 128": (partial(floods.wide_chat, background=True), 0),
    "5,000 tokens": (partial(floods.long_prompt, background=True), 0),
    "images, n: 16": (partial(floods.long_images, background=True), 0),
    "patternProperties": (partial(floods.with_schema, floods.PATTERNS), 2),
    "allOf": (partial(floods.with_schema, floods.ALL_OF), 2),
    "slow regexes": (partial(floods.with_schema, floods.SLOW_REGEXES), 1),
    "30 MB prompts": (partial(floods.completion, prompt="a " * 15_000_000, background=True), 4),
    "echo, n: 128": (
        partial(floods.completion, prompt=" word" * 7000, echo=True, n=128, max_tokens=0),
        1,
    ),
    "8 million prompts": (partial(floods.many_values, b"prompt", b"[1]"), 2),
    "8 million lists": (partial(floods.many_values, b"unknown", b"[]"), 2),
    "1.9 million tokens": (partial(floods.many_values, b"prompt", b"999", 1_900_000), 1),
    "20,000 messages": (partial(floods.chat, messages=[{"role": "user"}] * 20_000), 1),
    "16-bit PNG": (floods.grey_png, 2),
}


@contextmanager
def requests(server: Server, name: str, refusals: list[float]) -> Iterator[None]:
    """With no callers, the request is for a long job, and two of them run."""
    (make, callers), stop, jobs = FLOODS[name], Event(), []
    request = make()

    def send() -> None:
        response, seconds = timed(server.http.post, **request)
        if response.status_code == 202:
            jobs.append(response.headers["location"])
        elif response.is_error:
            refusals.append(seconds)

    def send_until_stopped() -> None:
        while not stop.is_set():
            send()

    with ThreadPoolExecutor(max(callers, 2)) as pool:
        sent = [pool.submit(send_until_stopped if callers else send) for _ in range(callers or 2)]
        try:
            yield
        finally:
            stop.set()
    for each in sent:
        each.result()
    for job in jobs:
        server.http.delete(job)


@contextmanager
def connections(server: Server, refusals: list[float]) -> Iterator[None]:
    """3,000 silent ones, and headers that never end."""
    connect, stop = partial(socket.create_connection, ("127.0.0.1", server.port)), Event()

    def endless_header() -> None:
        with connect() as connection, suppress(ConnectionError):
            connection.sendall(b"GET / HTTP/1.1\r\nx: ")
            while not stop.is_set():
                connection.sendall(b"x" * 65536)

    def again_and_again() -> None:
        while not stop.wait(0.01):
            refusals.append(timed(endless_header)[1])

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for _ in range(3000):
            stack.enter_context(connect())
        pool.submit(again_and_again)
        try:
            yield
        finally:
            stop.set()


def waits_of_b(server: Server) -> list[float]:
    """The worst seconds for a chat of one token, and for an image."""
    worst = [0.0, 0.0]
    for i, request in [*enumerate([floods.chat(), floods.image()])] * ROUNDS:
        response, seconds = timed(server.http.post, **request, **AS_B)
        response.raise_for_status()
        worst[i] = max(worst[i], seconds)
    return worst


def peak_since_last_call(process: Process) -> int:
    """In MB, with any children that are still alive."""
    family = [process.popen, *psutil.Process(process.popen.pid).children()]
    peak = sum(peak_mb(each.pid) for each in family)
    for each in family:
        Path(f"/proc/{each.pid}/clear_refs").write_text("5")
    return peak


def main() -> None:
    with temporary_cluster() as cluster:
        url = cluster.redis().url
        workers = [cluster.worker(url, model) for model in (SMOL, "demo")]
        server = cluster.gateway(url, env={"LATENTGATE_API_KEY": "a,b"}, key="a")
        for model in SMOL, "demo":
            server.wait_for_workers(model)
        waits_of_b(server)
        print("flood | B's token, s | B's image, s | A's refusal, s | gateway, MB | worker, MB")
        cases: dict[str, Callable[[list[float]], Any]] = {
            "none": lambda _: ExitStack(),
            **{name: partial(requests, server, name) for name in FLOODS},
            "connections": partial(connections, server),
        }
        for name, flood in cases.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                with flood(refusals := list[float]()):
                    time.sleep(0.5)
                    token, image = waits_of_b(server)
                refusal = f"{max(refusals):.2f}" if refusals else ""
                peaks = peak_since_last_call(server), max(map(peak_since_last_call, workers))
                print(name, f"{token:.2f}", f"{image:.2f}", refusal, *peaks, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
