"""A gateway's side of the broker: it submits jobs, streams their logs and ends overdue ones.

One reader serves every open stream. It reads a log only for a subscription that has asked for more,
so a slow client holds back nothing but its own cursor.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from latentgate import allocator
from latentgate.broker import wire
from latentgate.broker.health import HEARTBEAT_INTERVAL, Health
from latentgate.broker.transport import (
    CHANGES,
    Admission,
    Memory,
    Quota,
    Submission,
    Transport,
    UnavailableError,
)
from latentgate_models.contract import Event, Failed

logger = logging.getLogger(__name__)

T = TypeVar("T")

PAGE = 256  # events read for a subscription at a time
TRIM_AFTER = 100  # subscriptions, after which freed memory is worth a pause to trim
CANCELLED = Failed(499, "The job was cancelled.", code="cancelled")
OVERDUE = Failed(
    504, "The job passed its deadline, or nobody was left reading it.", code="deadline_exceeded"
)
GONE = Failed(410, "The job is no longer stored.", code="job_gone")


@dataclass(eq=False)
class Subscription:
    job_id: str
    cursor: int  # the number of the last event delivered
    stale: bool = True  # the log may have more
    waiting: bool = False
    pages: asyncio.Queue[list[Event]] = field(default_factory=asyncio.Queue)


class GatewayClient:
    def __init__(self, transport: Transport) -> None:
        self.health = Health()
        self.workers: list[wire.Heartbeat] = []
        self.memory = Memory()
        self._transport = transport
        self._store_full = False
        self._unconfirmed: set[str] = set()  # jobs whose callers were told to try again
        self._subscriptions: dict[str, set[Subscription]] = {}
        self._due: set[Subscription] = set()
        self._wake = asyncio.Event()
        # The loops of `run` have their own threads, so a burst of submissions delays no token.
        self._threads = ThreadPoolExecutor(3)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for loop in (self._listen, self._read, self._sweep):
                group.create_task(loop())

    async def submit(self, submission: Submission, quota: Quota) -> Admission:
        admission = await self._call_if_up(self._submit, submission, quota)
        if admission == "store_full" and not self._store_full:
            logger.warning("Redis has reached its maxmemory, so new jobs are refused")
            self._store_full = True
        elif admission == "queued" and self._store_full:
            logger.info("Redis has room again")
            self._store_full = False
        return admission

    async def find(self, job_id: str) -> tuple[str, str] | None:
        return await self._call_if_up(self._transport.find, job_id)

    async def page(self, job_id: str, after: int, limit: int = PAGE) -> list[Event]:
        [texts] = await self._call_if_up(self._transport.read, [(job_id, after)], limit)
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
        text = await self._call_if_up(self._transport.latest, job_id)
        return _decode([text] if text else [])

    async def cancel(self, job_id: str) -> bool:
        """False if the job had already ended."""
        return await self._call_if_up(self._transport.end, job_id, wire.encode(CANCELLED))

    async def mark_delivered(self, job_id: str) -> None:
        await self._call_if_up(self._transport.mark_delivered, job_id)

    async def erase(self, job_id: str) -> None:
        await self._call_if_up(self._transport.erase, job_id)

    async def backlog(self, queue: str) -> tuple[int, int]:
        return await self._call_if_up(self._transport.backlog, queue)

    async def refresh_workers(self) -> None:
        self.workers = list(wire.decode_heartbeats(await self._call_if_up(self._transport.workers)))

    @contextmanager
    def subscribe(self, job_id: str, after: int = 0) -> Iterator[Subscription]:
        """Read a job's events with `next_events`. A job with a subscription is never idle."""
        subscription = Subscription(job_id, after)
        self._subscriptions.setdefault(job_id, set()).add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions[job_id].remove(subscription)
            if not self._subscriptions[job_id]:
                del self._subscriptions[job_id]

    async def next_events(self, subscription: Subscription, max_wait: float) -> list[Event]:
        """The subscription's next events, or none if `max_wait` seconds pass first."""
        if subscription.pages.empty():
            subscription.waiting = True
            self._schedule(subscription)
        with suppress(TimeoutError):
            async with asyncio.timeout(max_wait):
                return await subscription.pages.get()
        return []

    async def _call_if_up(self, operation: Callable[..., T], *arguments: object) -> T:
        if not self.health.up:
            raise UnavailableError("the broker is away")
        return await asyncio.to_thread(operation, *arguments)

    async def _call(self, operation: Callable[..., T], *arguments: object) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, operation, *arguments)

    def _submit(self, submission: Submission, quota: Quota) -> Admission:
        try:
            return self._transport.submit(submission, quota)
        except UnavailableError:  # perhaps only the answer was lost
            self._unconfirmed.add(submission.id)
            raise

    def _schedule(self, subscription: Subscription) -> None:
        if subscription.stale and subscription.waiting:
            self._due.add(subscription)
            self._wake.set()

    def _changed(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            for subscription in self._subscriptions.get(job_id, ()):
                subscription.stale = True
                self._schedule(subscription)

    async def _listen(self) -> None:
        cursor = "0"
        while True:
            try:
                cursor, job_ids = await self._call(self._transport.wait, CHANGES, cursor, 0.5)
                self._changed(job_ids)
            except UnavailableError:
                await asyncio.sleep(HEARTBEAT_INTERVAL / 4)

    async def _read(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            subscriptions = [subscription for subscription in self._due if subscription.waiting]
            self._due.clear()
            for subscription in subscriptions:
                subscription.stale = False
            cursors = [(subscription.job_id, subscription.cursor) for subscription in subscriptions]
            with suppress(UnavailableError):  # the next sweep asks again
                logs = await self._call(self._transport.read, cursors, PAGE) if cursors else []
                for subscription, texts in zip(subscriptions, logs, strict=True):
                    if events := _decode(texts):
                        subscription.cursor += len(events)
                        subscription.stale |= len(events) == PAGE
                        subscription.waiting = False
                        subscription.pages.put_nowait(events)

    async def _sweep(self) -> None:
        busiest = 0
        while True:
            busiest = max(busiest, len(self._subscriptions))
            if busiest > TRIM_AFTER and not self._subscriptions:
                busiest = 0
                allocator.trim()
            with self.health.probe():
                await self._call(self._maintain, list(self._subscriptions))
                self._changed(list(self._subscriptions))  # in case a post was dropped
            await asyncio.sleep(HEARTBEAT_INTERVAL if self.health.up else HEARTBEAT_INTERVAL / 4)

    def _maintain(self, subscribed: list[str]) -> None:
        self._transport.touch(subscribed)
        self.workers = list(wire.decode_heartbeats(self._transport.workers()))
        self.memory = self._transport.memory()
        for job_id in list(self._unconfirmed):
            self._transport.end(job_id, wire.encode(CANCELLED))
            self._transport.erase(job_id)
            self._unconfirmed.remove(job_id)
        for job_id in self._transport.overdue() if self.health.past_grace_period else []:
            self._transport.end(job_id, wire.encode(OVERDUE))


def _decode(texts: list[str] | None) -> list[Event]:
    try:
        return [GONE] if texts is None else list(map(wire.decode_event, texts))
    except msgspec.DecodeError:  # one job's log must not end the reader that serves them all
        return [wire.UNREADABLE]
