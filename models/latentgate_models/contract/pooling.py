"""Requests and events of pooling models, which give one vector for each input."""

from latentgate_models.contract.value import Value

MAX_INPUTS = 2048  # of one request, as at OpenAI


class EmbedRequest(Value, tag="embed"):
    inputs: list[str | list[int]]
    prompt_name: str | None = None  # one of the checkpoint's own prompts
    dimensions: int | None = None
    truncate: int | None = None  # cut each input to this many tokens; -1 is the model's limit


class RerankRequest(Value, tag="rerank"):
    """Each document's vector is its one score."""

    query: str
    documents: list[str]
    truncate: int | None = None


class Pooled(Value, tag="pooled"):
    """The vectors of the job's next inputs."""

    vectors: list[bytes]  # each in little-endian float32
