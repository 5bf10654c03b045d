"""What crosses between the gateway and an engine: jobs, events and the engine protocol.

These values are stored in Redis as JSON, so they are a file format. A new field needs a default;
renaming or removing one needs a new format version and a migration. A worker passes on a job
with a field that it does not know, so a new meaning needs a new field, never a new use of an old.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeVar, runtime_checkable

from latentgate_models.contract.image import ImageRequest, Picture, Preview, Progress
from latentgate_models.contract.pooling import EmbedRequest, Pooled, RerankRequest
from latentgate_models.contract.text import Delta, Echo, TextRequest, Tokenized, TokenizeRequest
from latentgate_models.contract.value import Value

Request = TextRequest | TokenizeRequest | ImageRequest | EmbedRequest | RerankRequest
ModelKind = Literal["text", "image", "embedding", "rerank"]
_KINDS: dict[type, ModelKind] = {
    ImageRequest: "image",
    EmbedRequest: "embedding",
    RerankRequest: "rerank",
}


def model_kind(request: Request) -> ModelKind:
    return _KINDS.get(type(request), "text")


class Job(Value):
    """One request to one model. Its output depends on these fields alone, not on its batch."""

    id: str
    model: str
    request: Request
    seed: int  # 0 <= seed < 2**63
    tenant: str = ""  # tenants share no cached state
    created: int = 0  # Unix time; "now" for a chat template that prints the date
    seeded: bool = False  # the caller chose the seed, and so expects an exact repeat


class Started(Value, tag="started"):
    """A job's first event: an engine has found the request valid. The worker writes it."""

    context_length: int | None = None  # of that engine; it settles a `max_tokens` of `None`


class Done(Value, tag="done"):
    """The last event of a job that succeeded."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class Failed(Value, tag="failed"):
    """The last event of a job that did not succeed."""

    status: int  # HTTP's
    message: str
    param: str | None = None
    code: str | None = None


Event = Started | Echo | Delta | Tokenized | Progress | Preview | Picture | Pooled | Done | Failed
Last = Done | Failed


class RequestError(Exception):
    """A request that cannot be served. The message names the cause and the remedy."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.failure = Failed(status, message, param, code)


class LoadError(Exception):
    """A checkpoint that cannot be served. The message is one line for the operator."""


def first_line(error: Exception) -> str:
    """As much of a library's message as a `LoadError` can hold."""
    return str(error).strip().partition("\n")[0]


TEXT_ONLY = "it reads only text"


def images_refused(cause: str) -> RequestError:
    message = f"This model takes no images: {cause}. Remove them, or use another model."
    return RequestError(message, "messages", "images_not_supported")


class ModelInfo(Value):
    """What an engine tells gateways about itself."""

    kind: ModelKind
    capacity: int  # jobs that it runs at once
    context_length: int | None = None
    adapters: tuple[str, ...] = ()  # further names that `Job.model` may hold
    revision: str | None = None  # the checkpoint's commit, if it came from the hub
    image_refusal: str = TEXT_ONLY  # why its prompts can hold no images; empty if they can


Prepared = TypeVar("Prepared")


class Engine(Protocol[Prepared]):
    """Runs many jobs at once, a step at a time. Jobs join and leave between any two steps."""

    info: ModelInfo

    def prepare(self, job: Job, log: Sequence[Event]) -> Prepared:
        """Check a job and do its slow set-up, or raise `RequestError`.

        This alone runs on other threads, for several jobs at once, while `step` goes on. `budget`
        bounds its slow parts. `log` holds the events that earlier attempts wrote: the job
        continues after them and repeats none.
        """

    def add(self, prepared: Prepared) -> None: ...

    def cancel(self, job_id: str) -> None:
        """Forget a job, if it is here. Safe after a `step` that raised."""

    def step(self) -> list[tuple[str, Event]]:
        """Advance the batch and return (job id, event) pairs. `Done` or `Failed` ends a job."""

    def room(self) -> int:
        """How many more jobs it can start now."""

    def backlogged(self) -> set[str]:
        """Tenants that have a job here of which nothing runs.

        Even with no room, it takes any other tenant's job and gives it a fair share.
        """


@runtime_checkable
class Measured(Protocol):
    """An engine with figures of its own for the worker's metrics."""

    def gauges(self) -> Mapping[str, float]:
        """Called from any thread. A name that ends in `_total` only grows."""
