"""The transport on Redis: each operation is one call of redis.lua."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from latentgate.broker.transport import Claim, LeaseToken, LogAppend, Submission, UnavailableError

PREFIX = "latentgate:v1:"  # the format version of every key, and of what it holds
TIMEOUT = 3.0  # longer than any `wait`


@contextmanager
def _unavailable_on_error() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise UnavailableError(f"Redis did not answer: {error}") from None


class RedisTransport:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),  # callers know which operations may be repeated
        )
        # A Redis that is full refuses new jobs, but must let those that it has finish and leave.
        source = files("latentgate.broker").joinpath("redis.lua").read_text()
        self._admitting = self._redis.register_script(f"#!lua\n{source}")
        self._draining = self._redis.register_script(f"#!lua flags=allow-oom\n{source}")

    def _run(self, operation: str, *arguments: object) -> Any:
        script = self._admitting if operation == "submit" else self._draining
        with _unavailable_on_error():
            return script(args=[PREFIX, operation, msgspec.msgpack.encode(arguments)])

    def submit(self, submission: Submission, limit: int) -> bool:
        return bool(self._run("submit", submission, limit))

    def find(self, job_id: str) -> tuple[str, str] | None:
        found = self._run("find", job_id)
        return (found[0], found[1]) if found else None

    def read(self, cursors: Sequence[tuple[str, int]], limit: int) -> list[list[str] | None]:
        return self._run("read", cursors, limit)

    def latest(self, job_id: str) -> str | None:
        return self._run("latest", job_id)

    def touch(self, job_ids: Sequence[str]) -> None:
        self._run("touch", job_ids)

    def overdue(self) -> list[str]:
        return self._run("overdue")

    def end(self, job_id: str, event: str) -> bool:
        return bool(self._run("end", job_id, event))

    def erase(self, job_id: str) -> None:
        self._run("erase", job_id)

    def backlog(self, queue: str) -> tuple[int, int]:
        waiting, held = self._run("backlog", queue)
        return waiting, held

    def claim(self, queue: str, token: str, ttl: float, prefix: str = "") -> Claim | None:
        found = self._run("claim", queue, token, ttl, prefix)
        return Claim(*found) if found else None

    def append(self, batch: Sequence[LogAppend]) -> list[str]:
        return self._run("append", batch)

    def renew(self, lease_tokens: Sequence[LeaseToken], ttl: float) -> list[str]:
        return self._run("renew", lease_tokens, ttl)

    def release(self, lease_tokens: Sequence[LeaseToken], crashed: bool) -> None:
        self._run("release", lease_tokens, crashed)

    def requeue_expired(self, queue: str) -> int:
        return self._run("requeue_expired", queue)

    def wait(self, topic: str, cursor: str, timeout: float) -> tuple[str, list[str]]:
        with _unavailable_on_error():
            found: Any = self._redis.xread({PREFIX + topic: cursor}, block=round(timeout * 1000))
        if not found:
            return cursor, []
        [(_, posts)] = found
        return posts[-1][0], [job_id for _, post in posts for job_id in post["ids"].split()]

    def announce(self, worker: str, heartbeat: str, ttl: float) -> None:
        self._run("announce", worker, heartbeat, ttl)

    def workers(self) -> list[str]:
        return self._run("workers")
