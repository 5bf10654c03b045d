"""The transport for one machine with no Redis: the gateway's memory, which its workers reach
through a private socket."""

import os
from collections import OrderedDict, defaultdict, deque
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
    MAX_PREFIXES,
    UNBATCHED,
    Admission,
    Claim,
    Claimant,
    LeaseToken,
    LogAppend,
    Memory,
    Quota,
    Submission,
    Transport,
    arrivals,
    byte_size,
)


@dataclass
class _Account:
    """What a tenant stores."""

    size: int = 0
    delivered: dict[str, None] = field(default_factory=dict)  # ids, oldest first


@dataclass
class _Record:
    submission: Submission
    account: _Account
    max_bytes: int
    since: float
    due: float  # when it is overdue or, once it has ended, erased
    queued: float = 0.0
    size: int = 0
    preferred: list[str] = field(default_factory=list)  # workers
    refusals: dict[str, str] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
    holder: str | None = None
    lease_expiry: float = 0.0
    crashes: int = 0
    ended: bool = False

    def charge(self, size: int) -> None:
        self.size += size
        self.account.size += size

    def is_for(self, claimant: Claimant) -> bool:
        if claimant.fingerprint in self.refusals and set(claimant.peers) - set(self.refusals):
            return False
        delay = claimant.delay
        if self.preferred:
            delay = claimant.hit_delay if claimant.worker in self.preferred else claimant.miss_delay
        return self.submission.tenant.startswith(UNBATCHED) or monotonic() - self.queued >= delay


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
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._prefixes: dict[str, OrderedDict[str, None]] = {}  # by worker, oldest first

    def serve(self) -> Callable[[], Transport]:
        """Start serving. The result, called in a child process, connects to this transport."""

        class Server(BaseManager):
            pass

        secret = os.urandom(32)
        Server.register("transport", lambda: self)
        server = Server(authkey=secret).get_server()
        Thread(target=server.serve_forever, daemon=True).start()
        return partial(_connect, server.address, secret)

    def submit(self, submission: Submission, quota: Quota) -> Admission:
        with self._lock:
            if len(self._waiting[submission.queue].get(submission.tenant, ())) >= quota.waiting:
                return "queue_full"
            account, now = self._accounts[submission.tenant.removeprefix(UNBATCHED)], monotonic()
            due = now + min(submission.deadline, submission.idle_timeout)
            record = _Record(submission, account, quota.max_bytes, now, due)
            if not self._reserve(record, submission.size(), quota.admitted_bytes):
                return "quota_exceeded"
            record.preferred = self._holders_of_longest(submission.prefixes)
            self._jobs[submission.id] = record
            self._enqueue(record)
            return "queued"

    def find(self, job_id: str) -> tuple[str, str] | None:
        if not (record := self._jobs.get(job_id)):
            return None
        submission = record.submission
        return submission.job_without_body or submission.job, submission.formatter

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

    def mark_delivered(self, job_id: str) -> None:
        with self._lock:
            if (record := self._jobs.get(job_id)) and record.ended:
                record.account.delivered[job_id] = None

    def erase(self, job_id: str) -> None:
        with self._lock:
            if (record := self._jobs.get(job_id)) and record.ended:
                record.charge(-record.size)
                record.account.delivered.pop(job_id, None)
                del self._jobs[job_id]

    def backlog(self, queue: str) -> tuple[int, int]:
        with self._lock:
            return sum(map(len, self._waiting[queue].values())), len(self._held[queue])

    def memory(self) -> Memory:
        with self._lock:
            return Memory(sum(account.size for account in self._accounts.values()))

    def claim(self, queue: str, token: str, ttl: float, claimant: Claimant) -> Claim | None:
        with self._lock:
            if not (record := self._next_job(queue, claimant)):
                return None
            submission, by_tenant = record.submission, self._waiting[queue]
            by_tenant[submission.tenant] = by_tenant.pop(submission.tenant)  # round robin
            self._withdraw(record)
            record.holder, record.lease_expiry = token, monotonic() + ttl
            self._held[queue].add(submission.id)
            self._record_prefixes(claimant.worker, submission.prefixes)
            live = claimant.fingerprint, *claimant.peers
            refusals = {each: text for each, text in record.refusals.items() if each in live}
            return Claim(submission.id, submission.job, record.crashes, len(record.log), refusals)

    def refuse(self, lease_token: LeaseToken, fingerprint: str, refusal: str) -> None:
        with self._lock:
            if record := self._held_by(lease_token):
                record.refusals[fingerprint] = refusal
                self.release([lease_token], crashed=False)

    def append(self, batch: Sequence[LogAppend], overflow: str) -> list[str]:
        with self._lock:
            return [each.lease_token.token for each in batch if not self._extend(each, overflow)]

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
                record.preferred = []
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
            self._prefixes = {w: v for w, v in self._prefixes.items() if w in self._workers}
            return [heartbeat for heartbeat, _ in self._workers.values()]

    def _held_by(self, lease_token: LeaseToken) -> _Record | None:
        record = self._jobs.get(lease_token.id)
        return record if record and record.holder == lease_token.token else None

    def _reserve(self, record: _Record, size: int, limit: int) -> bool:
        while record.account.size + size > limit:
            if not record.account.delivered:
                return False
            self.erase(next(iter(record.account.delivered)))
        record.charge(size)
        return True

    def _holders_of_longest(self, prefixes: Sequence[str]) -> list[str]:
        for prefix in reversed(prefixes):
            if holders := [worker for worker, held in self._prefixes.items() if prefix in held]:
                return holders
        return []

    def _record_prefixes(self, worker: str, prefixes: Sequence[str]) -> None:
        held = self._prefixes.setdefault(worker, OrderedDict())
        for prefix in prefixes:
            held[prefix] = None
            held.move_to_end(prefix)
        while len(held) > MAX_PREFIXES:
            held.popitem(last=False)

    def _next_job(self, queue: str, claimant: Claimant) -> _Record | None:
        for tenant, waiting in self._waiting[queue].items():
            ids = () if tenant in claimant.skip else sorted(waiting, key=waiting.__getitem__)
            for job_id in ids:
                if self._jobs[job_id].is_for(claimant):
                    return self._jobs[job_id]
        return None

    def _extend(self, append: LogAppend, overflow: str) -> bool:
        record = self._held_by(append.lease_token)
        if not record or append.after > len(record.log):
            return False
        events = append.events[len(record.log) - append.after :]
        fits = self._reserve(record, byte_size(*events), record.max_bytes)
        self._write(record, events if fits else [overflow], append.last or not fits)
        return fits

    def _enqueue(self, record: _Record) -> None:
        submission, record.queued = record.submission, monotonic()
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
            if record.submission.job_without_body:
                record.charge(-byte_size(record.submission.job))
                record.submission = record.submission._replace(job="", prefixes=())
        self._topics[CHANGES].post(record.submission.id)


def _connect(address: Any, secret: bytes) -> Transport:
    class Client(BaseManager):
        pass

    Client.register("transport")
    client: Any = Client(address, secret)
    client.connect()
    return client.transport()
