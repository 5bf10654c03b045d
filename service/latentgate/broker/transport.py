"""The operations that Redis and the local transport both provide. Each is atomic."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

CHANGES = "changes"  # the topic that names each job whose log has grown
UNBATCHED = "light:"  # starts the submission's `tenant` for a job that needs no room in a batch


def arrivals(queue: str) -> str:
    """The topic that names each job that joins `queue`."""
    return f"arrivals:{queue}"


class UnavailableError(Exception):
    """The transport did not answer. The operation may or may not have happened."""


class Submission(NamedTuple):
    """A job to be queued. Times are seconds from now, so only the transport's clock matters."""

    id: str
    queue: str
    tenant: str
    job: str
    formatter: str  # how a gateway presents the events
    deadline: float  # it is overdue after this long
    idle_timeout: float  # or after this long without a `touch`
    result_ttl: float  # once ended, it is erased after this long without a `touch`
    job_without_files: str = ""  # a smaller `job` that is enough for gateways


class Claim(NamedTuple):
    id: str
    job: str
    crashes: int  # releases after a crash since its log last grew
    logged: int  # events


class LeaseToken(NamedTuple):
    """The right to write a job's log. Each claim has its own token, which fences earlier ones."""

    id: str
    token: str


class LogAppend(NamedTuple):
    lease_token: LeaseToken
    after: int  # events already in the log; this makes a repeated append harmless
    events: list[str]
    last: bool


class Transport(Protocol):
    """Blocking and thread-safe. A job's log holds events numbered from 1."""

    def submit(self, submission: Submission, limit: int) -> bool:
        """Queue a job, unless its tenant already has `limit` waiting in that queue."""

    def find(self, job_id: str) -> tuple[str, str] | None:
        """A job's `job_without_files`, or failing that its `job`, and its `formatter`."""

    def read(self, cursors: Sequence[tuple[str, int]], limit: int) -> list[list[str] | None]:
        """For each (id, number), up to `limit` later events, or `None` if there is no such job."""

    def latest(self, job_id: str) -> str | None:
        """The last event so far."""

    def touch(self, job_ids: Sequence[str]) -> None:
        """Record that someone still wants these jobs."""

    def overdue(self) -> list[str]:
        """Unfinished jobs whose deadline or idle timeout has run out."""

    def end(self, job_id: str, event: str) -> bool:
        """Give an unfinished job its last event, whoever holds it."""

    def erase(self, job_id: str) -> None:
        """Forget a job that has ended."""

    def backlog(self, queue: str) -> tuple[int, int]:
        """How many jobs are waiting, and how many are held."""

    def claim(self, queue: str, token: str, ttl: float, prefix: str = "") -> Claim | None:
        """Lease the oldest job of the next tenant in turn, of those that start with `prefix`."""

    def append(self, batch: Sequence[LogAppend]) -> list[str]:
        """Extend logs. Returns the tokens that were refused."""

    def renew(self, lease_tokens: Sequence[LeaseToken], ttl: float) -> list[str]:
        """Extend leases. Returns the tokens that were refused."""

    def release(self, lease_tokens: Sequence[LeaseToken], crashed: bool) -> None:
        """Put jobs back in their old places in the queue. `crashed` counts a crash for each."""

    def requeue_expired(self, queue: str) -> int:
        """Requeue the jobs whose lease has expired, each with one more crash. Returns how many."""

    def wait(self, topic: str, cursor: str, timeout: float) -> tuple[str, list[str]]:
        """A new cursor and the ids posted since `cursor`, "0" at first. Old posts are dropped."""

    def announce(self, worker: str, heartbeat: str, ttl: float) -> None:
        """List a worker for `ttl` seconds."""

    def workers(self) -> list[str]:
        """The heartbeat of each listed worker."""
