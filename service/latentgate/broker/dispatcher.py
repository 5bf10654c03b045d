"""A gateway's side of the broker: it submits jobs, follows their logs and ends overdue ones.

One reader serves every open stream. It reads a log only for a follower that has asked for more, so
a slow client holds back nothing but its own cursor.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from latentgate import allocator
from latentgate.broker import wire
from latentgate.broker.health import HEARTBEAT, Health
from latentgate.broker.transport import CHANGES, Ticket, Transport, UnavailableError
from latentgate_models.contract import Event, Failed

T = TypeVar("T")

PAGE = 256  # events read for a follower at a time
CROWD = 100  # followers, whose memory is worth a pause to give back once they have gone
CANCELLED = Failed(499, "The job was cancelled.", code="cancelled")
OVERDUE = Failed(
    504, "The job passed its deadline, or nobody was left reading it.", code="deadline_exceeded"
)
GONE = Failed(410, "The job is no longer stored.", code="job_gone")


@dataclass(eq=False)
class Follower:
    job_id: str
    cursor: int  # the number of the last event handed over
    stale: bool = True  # the log may have more
    wanting: bool = False
    pages: asyncio.Queue[list[Event]] = field(default_factory=asyncio.Queue)


class Dispatcher:
    def __init__(self, transport: Transport) -> None:
        self.health = Health()
        self.workers: list[wire.Presence] = []
        self._transport = transport
        self._followers: dict[str, set[Follower]] = {}
        self._due: set[Follower] = set()
        self._wake = asyncio.Event()
        # The loops of `run` have their own threads, so a burst of submissions delays no token.
        self._threads = ThreadPoolExecutor(3)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for loop in (self._listen, self._read, self._sweep):
                group.create_task(loop())

    async def submit(self, ticket: Ticket, limit: int) -> bool:
        return await self._ask(self._transport.submit, ticket, limit)

    async def find(self, job_id: str) -> tuple[str, str] | None:
        return await self._ask(self._transport.find, job_id)

    async def page(self, job_id: str, after: int, limit: int = PAGE) -> list[Event]:
        [texts] = await self._ask(self._transport.read, [(job_id, after)], limit)
        return _decode(texts)

    async def log(self, job_id: str) -> list[Event]:
        """Read in pages, since Redis and this process do nothing else during a read."""
        log = page = await self.page(job_id, 0)
        while len(page) == PAGE:
            page = await self.page(job_id, len(log))
            log += page
        return log

    async def latest(self, job_id: str) -> list[Event]:
        """The log's last event so far, if it has any."""
        text = await self._ask(self._transport.latest, job_id)
        return _decode([text] if text else [])

    async def cancel(self, job_id: str) -> bool:
        """False if the job had already ended."""
        return await self._ask(self._transport.end, job_id, wire.encode(CANCELLED))

    async def erase(self, job_id: str) -> None:
        await self._ask(self._transport.erase, job_id)

    async def backlog(self, queue: str) -> tuple[int, int]:
        return await self._ask(self._transport.backlog, queue)

    async def refresh_workers(self) -> None:
        self.workers = list(map(wire.decode_presence, await self._ask(self._transport.workers)))

    @contextmanager
    def follow(self, job_id: str, after: int = 0) -> Iterator[Follower]:
        """Read a job's events with `more`. A job that is followed is not abandoned."""
        follower = Follower(job_id, after)
        self._followers.setdefault(job_id, set()).add(follower)
        try:
            yield follower
        finally:
            self._followers[job_id].remove(follower)
            if not self._followers[job_id]:
                del self._followers[job_id]

    async def more(self, follower: Follower, patience: float) -> list[Event]:
        """The follower's next events, or none if `patience` seconds pass first."""
        if follower.pages.empty():
            follower.wanting = True
            self._schedule(follower)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                return await follower.pages.get()
        return []

    async def _ask(self, operation: Callable[..., T], *arguments: object) -> T:
        if not self.health.up:
            raise UnavailableError("the broker is away")
        return await asyncio.to_thread(operation, *arguments)

    async def _call(self, operation: Callable[..., T], *arguments: object) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, operation, *arguments)

    def _schedule(self, follower: Follower) -> None:
        if follower.stale and follower.wanting:
            self._due.add(follower)
            self._wake.set()

    def _changed(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            for follower in self._followers.get(job_id, ()):
                follower.stale = True
                self._schedule(follower)

    async def _listen(self) -> None:
        cursor = "0"
        while True:
            try:
                cursor, job_ids = await self._call(self._transport.wait, CHANGES, cursor, 0.5)
                self._changed(job_ids)
            except UnavailableError:
                await asyncio.sleep(HEARTBEAT / 4)

    async def _read(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            followers = [follower for follower in self._due if follower.wanting]
            self._due.clear()
            for follower in followers:
                follower.stale = False
            cursors = [(follower.job_id, follower.cursor) for follower in followers]
            with suppress(UnavailableError):  # the next sweep asks again
                logs = await self._call(self._transport.read, cursors, PAGE) if cursors else []
                for follower, texts in zip(followers, logs, strict=True):
                    if events := _decode(texts):
                        follower.cursor += len(events)
                        follower.stale |= len(events) == PAGE
                        follower.wanting = False
                        follower.pages.put_nowait(events)

    async def _sweep(self) -> None:
        busiest = 0
        while True:
            busiest = max(busiest, len(self._followers))
            if busiest > CROWD and not self._followers:
                busiest = 0
                allocator.trim()
            with self.health.probe():
                await self._call(self._tend, list(self._followers))
                self._changed(list(self._followers))  # in case a post was dropped
            await asyncio.sleep(HEARTBEAT if self.health.up else HEARTBEAT / 4)

    def _tend(self, followed: list[str]) -> None:
        self._transport.touch(followed)
        self.workers = list(map(wire.decode_presence, self._transport.workers()))
        for job_id in self._transport.overdue() if self.health.settled else []:
            self._transport.end(job_id, wire.encode(OVERDUE))


def _decode(texts: list[str] | None) -> list[Event]:
    try:
        return [GONE] if texts is None else list(map(wire.decode_event, texts))
    except msgspec.DecodeError:  # one job's log must not end the reader that serves them all
        return [wire.UNREADABLE]
