"""The transport on Redis: each operation is one call of redis.lua."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

import msgspec
import redis

from latentgate.broker.redis_url import TIMEOUT, connect
from latentgate.broker.transport import (
    MAX_PREFIXES,
    Admission,
    Claim,
    Claimant,
    LeaseToken,
    LogAppend,
    Memory,
    Quota,
    Submission,
    UnavailableError,
)

PREFIX = "latentgate:v1:"  # the format version of every key, and of what it holds


class RedisTransport:
    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        # A Redis that is full refuses new jobs, but must let those that it has finish and leave.
        source = files("latentgate.broker").joinpath("redis.lua").read_text()
        self._admitting = self._redis.register_script(f"#!lua\n{source}")
        self._draining = self._redis.register_script(f"#!lua flags=allow-oom\n{source}")

    @contextmanager
    def _unavailable_on_error(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # After a failover the address leads to the new primary, but open connections do not.
            self._redis.connection_pool.disconnect(inuse_connections=False)
            raise UnavailableError(f"Redis did not answer: {error}") from None

    def _run(self, operation: str, *arguments: object) -> Any:
        with self._unavailable_on_error():
            return self._draining(args=_script_args(operation, *arguments))

    def _memory_info(self) -> Any:
        # Some hosts and ACLs withhold INFO.
        with self._unavailable_on_error(), suppress(redis.ResponseError):
            return self._redis.info("memory")
        return {}

    def eviction_policy(self) -> str | None:
        """Its `maxmemory-policy`, if that is known to evict."""
        policy = self._memory_info().get("maxmemory_policy")
        return None if policy == "noeviction" else policy

    def submit(self, submission: Submission, quota: Quota) -> Admission:
        with self._unavailable_on_error(), suppress(redis.OutOfMemoryError):
            # A paused Redis runs what it was sent when it wakes, long after we have given up.
            clock: Any = self._redis.time()
            not_after = clock[0] + clock[1] / 1e6 + TIMEOUT
            args = _script_args("submit", submission, submission.size(), quota, not_after)
            admission: Any = self._admitting(args=args)
            return admission
        return "store_full"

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

    def mark_delivered(self, job_id: str) -> None:
        self._run("mark_delivered", job_id)

    def erase(self, job_id: str) -> None:
        self._run("erase", job_id)

    def backlog(self, queue: str) -> tuple[int, int]:
        waiting, held = self._run("backlog", queue)
        return waiting, held

    def memory(self) -> Memory:
        info = self._memory_info()
        return Memory(info.get("used_memory", 0), info.get("maxmemory", 0))

    def claim(self, queue: str, token: str, ttl: float, claimant: Claimant) -> Claim | None:
        if not (found := self._run("claim", queue, token, ttl, claimant, MAX_PREFIXES)):
            return None
        job_id, job, crashes, logged, refusals = found
        return Claim(job_id, job, crashes, logged, dict(refusals))

    def refuse(self, lease_token: LeaseToken, fingerprint: str, refusal: str) -> None:
        self._run("refuse", lease_token, fingerprint, refusal)

    def append(self, batch: Sequence[LogAppend], overflow: str) -> list[str]:
        return self._run("append", batch, overflow)

    def renew(self, lease_tokens: Sequence[LeaseToken], ttl: float) -> list[str]:
        return self._run("renew", lease_tokens, ttl)

    def release(self, lease_tokens: Sequence[LeaseToken], crashed: bool) -> None:
        self._run("release", lease_tokens, crashed)

    def requeue_expired(self, queue: str) -> int:
        return self._run("requeue_expired", queue)

    def wait(self, topic: str, cursor: str, timeout: float) -> tuple[str, list[str]]:
        with self._unavailable_on_error():
            found: Any = self._redis.xread({PREFIX + topic: cursor}, block=round(timeout * 1000))
        if not found:
            return cursor, []
        [posts] = found.values()
        return posts[-1][0], [job_id for _, post in posts for job_id in post["ids"].split()]

    def announce(self, worker: str, heartbeat: str, ttl: float) -> None:
        self._run("announce", worker, heartbeat, ttl)

    def workers(self) -> list[str]:
        return self._run("workers")


def _script_args(operation: str, *arguments: object) -> list[str | bytes]:
    return [PREFIX, operation, msgspec.msgpack.encode(arguments)]
