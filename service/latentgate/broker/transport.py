"""The operations that Redis and the local transport both provide. Each is atomic."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

CHANGES = "changes"  # the topic that names each job whose log has grown
UNBATCHED = "light:"  # starts the submission's `tenant` for a job that needs no room in a batch
JOB_OVERHEAD = 1024  # bytes counted for a job beside its texts, so that tiny jobs add up too
MAX_PREFIXES = 16_384  # prefix hashes remembered for each worker

Admission = Literal["queued", "queue_full", "quota_exceeded", "store_full"]


def arrivals(queue: str) -> str:
    """The topic that names each job that joins `queue`."""
    return f"arrivals:{queue}"


def byte_size(*texts: str) -> int:
    return sum(len(text if text.isascii() else text.encode()) for text in texts)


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
    job_without_body: str = ""  # enough of `job` for gateways, and all that is kept once it ends
    prefixes: Sequence[str] = ()  # hashes of ever longer prefixes of its prompt

    def size(self) -> int:
        return JOB_OVERHEAD + byte_size(self.job, self.formatter, self.job_without_body)


class Quota(NamedTuple):
    """A tenant's limits. Bytes are those of its jobs and their logs, in all queues together."""

    waiting: int  # jobs in one queue
    admitted_bytes: int  # a job that would take it past this is refused
    max_bytes: int  # a job whose log would take it past this is ended


class Memory(NamedTuple):
    """Of the whole store, in bytes. 0 stands for none or unknown."""

    used: int = 0
    limit: int = 0


class Claimant(NamedTuple):
    """A worker, and which jobs it will take. A delay is how long a job must have been queued."""

    worker: str = ""
    fingerprint: str = ""  # workers with the same one can run the same jobs
    peers: Sequence[str] = ()  # the other fingerprints among the queue's workers
    skip: Sequence[str] = ()  # tenants, as submissions name them
    delay: float = 0.0  # for a job whose prefix no worker holds
    hit_delay: float = 0.0  # for one of which this worker holds the longest prefix
    miss_delay: float = 0.0  # for one of which only others do


class Claim(NamedTuple):
    id: str
    job: str
    crashes: int  # releases after a crash since its log last grew
    logged: int  # events
    refusals: dict[str, str]  # by fingerprint, of the claimant and its peers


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

    def submit(self, submission: Submission, quota: Quota) -> Admission:
        """Queue a job, or say why not. It is never queued after the caller has stopped waiting."""

    def find(self, job_id: str) -> tuple[str, str] | None:
        """A job's `job_without_body`, or failing that its `job`, and its `formatter`."""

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

    def mark_delivered(self, job_id: str) -> None:
        """Let an ended job be erased early, oldest first, when its tenant needs the bytes."""

    def erase(self, job_id: str) -> None:
        """Forget a job that has ended."""

    def backlog(self, queue: str) -> tuple[int, int]:
        """How many jobs are waiting, and how many are held."""

    def memory(self) -> Memory: ...

    def claim(self, queue: str, token: str, ttl: float, claimant: Claimant) -> Claim | None:
        """Of the next tenant in turn that has a job for `claimant`, lease the oldest such job.

        A job that its fingerprint has refused is left to its peers, until all have refused it too.
        `UNBATCHED` jobs have no delay.
        """

    def refuse(self, lease_token: LeaseToken, fingerprint: str, refusal: str) -> None:
        """Release a job, and record why workers with this fingerprint cannot run it."""

    def append(self, batch: Sequence[LogAppend], overflow: str) -> list[str]:
        """Extend logs, or past `max_bytes` end them with `overflow`. Returns the refused tokens."""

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
