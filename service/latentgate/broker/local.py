"""The transport for one machine with no Redis: the gateway's memory, which its workers reach
through a private socket."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from multiprocessing.managers import BaseManager
from threading import Condition, RLock, Thread
from time import monotonic
from typing import Any

from latentgate.broker.transport import (
    CHANGES,
    Claim,
    LeaseToken,
    LogAppend,
    Submission,
    Transport,
    arrivals,
)


@dataclass
class _Record:
    submission: Submission
    since: float
    due: float  # when it is overdue or, once it has ended, erased
    log: list[str] = field(default_factory=list)
    holder: str | None = None
    lease_expiry: float = 0.0
    crashes: int = 0
    ended: bool = False


class _Topic:
    def __init__(self, lock: RLock) -> None:
        self.posts: deque[tuple[int, str]] = deque(maxlen=10_000)
        self.count = 0
        self.posted = Condition(lock)

    def post(self, job_id: str) -> None:
        self.count += 1
        self.posts.append((self.count, job_id))
        self.posted.notify_all()


class LocalTransport:
    def __init__(self) -> None:
        self._lock = RLock()
        self._jobs: dict[str, _Record] = {}
        # queue -> tenant, in the order of their turns -> id -> when it was submitted
        self._waiting: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        self._held: dict[str, set[str]] = defaultdict(set)
        self._topics: dict[str, _Topic] = defaultdict(lambda: _Topic(self._lock))
        self._workers: dict[str, tuple[str, float]] = {}

    def serve(self) -> Callable[[], Transport]:
        """Start serving. The result, called in a child process, connects to this transport."""

        class Server(BaseManager):
            pass

        secret = os.urandom(32)
        Server.register("transport", lambda: self)
        server = Server(authkey=secret).get_server()
        Thread(target=server.serve_forever, daemon=True).start()
        return partial(_connect, server.address, secret)

    def submit(self, submission: Submission, limit: int) -> bool:
        with self._lock:
            if len(self._waiting[submission.queue].get(submission.tenant, ())) >= limit:
                return False
            now = monotonic()
            self._jobs[submission.id] = _Record(
                submission, now, now + min(submission.deadline, submission.idle_timeout)
            )
            self._enqueue(self._jobs[submission.id])
            return True

    def find(self, job_id: str) -> tuple[str, str] | None:
        record = self._jobs.get(job_id)
        return (
            (
                record.submission.job_without_files or record.submission.job,
                record.submission.formatter,
            )
            if record
            else None
        )

    def read(self, cursors: Sequence[tuple[str, int]], limit: int) -> list[list[str] | None]:
        with self._lock:
            return [
                self._jobs[job_id].log[after : after + limit] if job_id in self._jobs else None
                for job_id, after in cursors
            ]

    def latest(self, job_id: str) -> str | None:
        record = self._jobs.get(job_id)
        return record.log[-1] if record and record.log else None

    def touch(self, job_ids: Sequence[str]) -> None:
        with self._lock:
            for record in filter(None, map(self._jobs.get, job_ids)):
                submission, now = record.submission, monotonic()
                if record.ended:
                    record.due = now + submission.result_ttl
                else:
                    record.due = min(
                        record.since + submission.deadline, now + submission.idle_timeout
                    )

    def overdue(self) -> list[str]:
        with self._lock:
            now = monotonic()
            due = [job_id for job_id, record in self._jobs.items() if record.due <= now]
            for job_id in due:
                self.erase(job_id)
            return [job_id for job_id in due if job_id in self._jobs]

    def end(self, job_id: str, event: str) -> bool:
        with self._lock:
            record = self._jobs.get(job_id)
            if not record or record.ended:
                return False
            self._write(record, [event], last=True)
            return True

    def erase(self, job_id: str) -> None:
        with self._lock:
            if job_id in self._jobs and self._jobs[job_id].ended:
                del self._jobs[job_id]

    def backlog(self, queue: str) -> tuple[int, int]:
        with self._lock:
            return sum(map(len, self._waiting[queue].values())), len(self._held[queue])

    def claim(self, queue: str, token: str, ttl: float, prefix: str = "") -> Claim | None:
        with self._lock:
            by_tenant = self._waiting[queue]
            tenant = next((each for each in by_tenant if each.startswith(prefix)), None)
            if tenant is None:
                return None
            waiting = by_tenant[tenant] = by_tenant.pop(tenant)  # round robin
            record = self._jobs[min(waiting, key=waiting.__getitem__)]
            self._withdraw(record)
            record.holder, record.lease_expiry = token, monotonic() + ttl
            self._held[queue].add(record.submission.id)
            return Claim(
                record.submission.id, record.submission.job, record.crashes, len(record.log)
            )

    def append(self, batch: Sequence[LogAppend]) -> list[str]:
        refused = []
        with self._lock:
            for lease_token, after, events, last in batch:
                if (record := self._held_by(lease_token)) and after <= len(record.log):
                    self._write(record, events[len(record.log) - after :], last)
                else:
                    refused.append(lease_token.token)
        return refused

    def renew(self, lease_tokens: Sequence[LeaseToken], ttl: float) -> list[str]:
        with self._lock:
            for record in filter(None, map(self._held_by, lease_tokens)):
                record.lease_expiry = monotonic() + ttl
            return [
                lease_token.token for lease_token in lease_tokens if not self._held_by(lease_token)
            ]

    def release(self, lease_tokens: Sequence[LeaseToken], crashed: bool) -> None:
        with self._lock:
            for record in filter(None, map(self._held_by, lease_tokens)):
                self._withdraw(record)
                record.crashes += crashed
                self._enqueue(record)

    def requeue_expired(self, queue: str) -> int:
        with self._lock:
            held = (self._jobs[job_id] for job_id in self._held[queue])
            late = [
                LeaseToken(r.submission.id, str(r.holder))
                for r in held
                if r.lease_expiry <= monotonic()
            ]
            self.release(late, crashed=True)
            return len(late)

    def wait(self, topic: str, cursor: str, timeout: float) -> tuple[str, list[str]]:
        with self._lock:
            channel, seen = self._topics[topic], int(cursor)
            channel.posted.wait_for(lambda: channel.count > seen, timeout)
            fresh = takewhile(lambda post: post[0] > seen, reversed(channel.posts))
            return str(channel.count), [job_id for _, job_id in fresh][::-1]

    def announce(self, worker: str, heartbeat: str, ttl: float) -> None:
        with self._lock:
            self._workers[worker] = heartbeat, monotonic() + ttl

    def workers(self) -> list[str]:
        with self._lock:
            self._workers = {w: v for w, v in self._workers.items() if v[1] > monotonic()}
            return [heartbeat for heartbeat, _ in self._workers.values()]

    def _held_by(self, lease_token: LeaseToken) -> _Record | None:
        record = self._jobs.get(lease_token.id)
        return record if record and record.holder == lease_token.token else None

    def _enqueue(self, record: _Record) -> None:
        submission = record.submission
        self._waiting[submission.queue].setdefault(submission.tenant, {})[submission.id] = (
            record.since
        )
        self._topics[arrivals(submission.queue)].post(submission.id)

    def _withdraw(self, record: _Record) -> None:
        """Make a job neither waiting nor held."""
        submission, by_tenant = record.submission, self._waiting[record.submission.queue]
        record.holder = None
        self._held[submission.queue].discard(submission.id)
        by_tenant.get(submission.tenant, {}).pop(submission.id, None)
        if not by_tenant.get(submission.tenant):
            by_tenant.pop(submission.tenant, None)

    def _write(self, record: _Record, events: list[str], last: bool) -> None:
        record.log += events
        record.crashes = 0
        if last:
            self._withdraw(record)
            record.ended, record.due = True, monotonic() + record.submission.result_ttl
        self._topics[CHANGES].post(record.submission.id)


def _connect(address: Any, secret: bytes) -> Transport:
    class Client(BaseManager):
        pass

    Client.register("transport")
    client: Any = Client(address, secret)
    client.connect()
    return client.transport()
