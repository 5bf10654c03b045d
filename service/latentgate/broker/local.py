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

from latentgate.broker.transport import CHANGES, Claim, Entries, Hold, Ticket, Transport, arrivals


@dataclass
class _Record:
    ticket: Ticket
    since: float
    due: float  # when it is overdue or, once it has ended, erased
    log: list[str] = field(default_factory=list)
    holder: str | None = None
    lease: float = 0.0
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

    def share(self) -> Callable[[], Transport]:
        """Start serving. The result, called in a child process, connects to this transport."""

        class Host(BaseManager):
            pass

        secret = os.urandom(32)
        Host.register("transport", lambda: self)
        server = Host(authkey=secret).get_server()
        Thread(target=server.serve_forever, daemon=True).start()
        return partial(_connect, server.address, secret)

    def submit(self, ticket: Ticket, limit: int) -> bool:
        with self._lock:
            if len(self._waiting[ticket.queue].get(ticket.tenant, ())) >= limit:
                return False
            now = monotonic()
            self._jobs[ticket.id] = _Record(
                ticket, now, now + min(ticket.deadline, ticket.patience)
            )
            self._enqueue(self._jobs[ticket.id])
            return True

    def find(self, job_id: str) -> tuple[str, str] | None:
        record = self._jobs.get(job_id)
        return (record.ticket.outline or record.ticket.job, record.ticket.reply) if record else None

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
                ticket, now = record.ticket, monotonic()
                if record.ended:
                    record.due = now + ticket.keep
                else:
                    record.due = min(record.since + ticket.deadline, now + ticket.patience)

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

    def claim(self, queue: str, token: str, lease: float, prefix: str = "") -> Claim | None:
        with self._lock:
            lanes = self._waiting[queue]
            tenant = next((each for each in lanes if each.startswith(prefix)), None)
            if tenant is None:
                return None
            lane = lanes[tenant] = lanes.pop(tenant)  # to the back of the line
            record = self._jobs[min(lane, key=lane.__getitem__)]
            self._withdraw(record)
            record.holder, record.lease = token, monotonic() + lease
            self._held[queue].add(record.ticket.id)
            return Claim(record.ticket.id, record.ticket.job, record.crashes, len(record.log))

    def append(self, batch: Sequence[Entries]) -> list[str]:
        refused = []
        with self._lock:
            for hold, after, events, last in batch:
                if (record := self._holding(hold)) and after <= len(record.log):
                    self._write(record, events[len(record.log) - after :], last)
                else:
                    refused.append(hold.token)
        return refused

    def renew(self, holds: Sequence[Hold], lease: float) -> list[str]:
        with self._lock:
            for record in filter(None, map(self._holding, holds)):
                record.lease = monotonic() + lease
            return [hold.token for hold in holds if not self._holding(hold)]

    def release(self, holds: Sequence[Hold], blame: bool) -> None:
        with self._lock:
            for record in filter(None, map(self._holding, holds)):
                self._withdraw(record)
                record.crashes += blame
                self._enqueue(record)

    def reap(self, queue: str) -> int:
        with self._lock:
            held = (self._jobs[job_id] for job_id in self._held[queue])
            late = [Hold(r.ticket.id, str(r.holder)) for r in held if r.lease <= monotonic()]
            self.release(late, blame=True)
            return len(late)

    def wait(self, topic: str, cursor: str, timeout: float) -> tuple[str, list[str]]:
        with self._lock:
            board, seen = self._topics[topic], int(cursor)
            board.posted.wait_for(lambda: board.count > seen, timeout)
            fresh = takewhile(lambda post: post[0] > seen, reversed(board.posts))
            return str(board.count), [job_id for _, job_id in fresh][::-1]

    def announce(self, worker: str, presence: str, ttl: float) -> None:
        with self._lock:
            self._workers[worker] = presence, monotonic() + ttl

    def workers(self) -> list[str]:
        with self._lock:
            self._workers = {w: v for w, v in self._workers.items() if v[1] > monotonic()}
            return [presence for presence, _ in self._workers.values()]

    def _holding(self, hold: Hold) -> _Record | None:
        record = self._jobs.get(hold.id)
        return record if record and record.holder == hold.token else None

    def _enqueue(self, record: _Record) -> None:
        ticket = record.ticket
        self._waiting[ticket.queue].setdefault(ticket.tenant, {})[ticket.id] = record.since
        self._topics[arrivals(ticket.queue)].post(ticket.id)

    def _withdraw(self, record: _Record) -> None:
        """Make a job neither waiting nor held."""
        ticket, lanes = record.ticket, self._waiting[record.ticket.queue]
        record.holder = None
        self._held[ticket.queue].discard(ticket.id)
        lanes.get(ticket.tenant, {}).pop(ticket.id, None)
        if not lanes.get(ticket.tenant):
            lanes.pop(ticket.tenant, None)

    def _write(self, record: _Record, events: list[str], last: bool) -> None:
        record.log += events
        record.crashes = 0
        if last:
            self._withdraw(record)
            record.ended, record.due = True, monotonic() + record.ticket.keep
        self._topics[CHANGES].post(record.ticket.id)


def _connect(address: Any, secret: bytes) -> Transport:
    class Guest(BaseManager):
        pass

    Guest.register("transport")
    guest: Any = Guest(address, secret)
    guest.connect()
    return guest.transport()
