"""`/v1/embeddings` and `/v1/rerank`: their request bodies, response formatters and routes."""

import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired

import msgspec
from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, field_validator
from typing_extensions import TypedDict

from latentgate.gateway.api.text.body import TokenId
from latentgate.gateway.formatter import Frame, ResponseFormatter
from latentgate.gateway.json import Items, JsonRoute, refuse
from latentgate.gateway.submit import OTHER_RESPONSES, GenerationBody, TenantSubmitter
from latentgate_models.contract import Done, Event, Job
from latentgate_models.contract.pooling import MAX_INPUTS, EmbedRequest, Pooled, RerankRequest

router = APIRouter(tags=["pooling"], route_class=JsonRoute)

UNSUPPORTED = (
    refuse("the reply comes whole", "stream")
    | refuse("send `input`", "messages")
    | refuse("use `prompt_name`, or put the words in the text", "instruction task prompt")
    | refuse("use `truncate_prompt_tokens`", "max_tokens_per_doc max_chunks_per_doc")
    | refuse("send each document as a string", "rank_fields")
    | refuse("the checkpoint says how its inputs are tokenized", "chat_template_kwargs")
    | refuse("the checkpoint says how its inputs are tokenized", add_special_tokens=[True])
    | refuse("the checkpoint says how its outputs are scaled", "raw_scores")
    | refuse("the checkpoint says how its outputs are scaled", normalize=[], use_activation=[])
    | refuse("the end is what is cut", truncation_side=["right"], truncation_direction=["Right"])
    | refuse("vectors are float32", embed_dtype=["float32"], endianness=["native", "little"])
    | refuse("keys take turns", "priority")
)


class PoolingBody(GenerationBody):
    unsupported = UNSUPPORTED

    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut each input to this many tokens; -1 is the model's limit."
    )
    truncate: bool = Field(False, description="The same as `truncate_prompt_tokens: -1`.")

    def cut(self) -> int | None:
        return self.truncate_prompt_tokens or (-1 if self.truncate else None)


class EmbeddingBody(PoolingBody):
    input: Items[str | Annotated[Items[TokenId], Field(min_length=1)]] = Field(
        min_length=1, max_length=MAX_INPUTS, examples=[["a red sneaker"]]
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only this many of the first.")
    prompt_name: str | None = Field(
        None,
        validation_alias=AliasChoices("prompt_name", "input_type"),
        description="One of the checkpoint's own prompts, such as `query`.",
    )

    @field_validator("input", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        tokens = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if tokens or isinstance(value, str) else value


class Document(TypedDict):
    text: str


class RerankBody(PoolingBody):
    query: str = Field(examples=["What is the capital of France?"])
    documents: Items[str | Document] = Field(
        min_length=1, max_length=MAX_INPUTS, examples=[["Paris is in France."]]
    )
    top_n: int = Field(0, ge=0, description="Give only the best so many; 0 gives all.")
    return_documents: bool = True


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Sequence[float] | bytes


class Embeddings(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: PoolingUsage


class PoolingFormatter(ResponseFormatter):
    def frames(self, job: Job, event: Event) -> Iterator[Frame]:
        if isinstance(event, Done):
            yield Frame({"usage": _usage(event), "result": f"/v1/jobs/{job.id}"})


class EmbeddingFormatter(PoolingFormatter, tag="embedding"):
    base64: bool = False

    def full_body(self, job: Job, log: Sequence[Event]) -> Embeddings:
        vectors = _vectors(log) if self.base64 else map(_as_json, _vectors(log))
        data = [Embedding(object="embedding", index=i, embedding=v) for i, v in enumerate(vectors)]
        return Embeddings(
            id=job.id, object="list", model=job.model, data=data, usage=_usage(log[-1])
        )


class RerankFormatter(PoolingFormatter, tag="rerank"):
    top_n: int = 0
    documents: list[str] = []  # if they are to be returned

    def full_body(self, job: Job, log: Sequence[Event]) -> Ranking:
        scores = [_floats(each)[0] for each in _vectors(log)]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]
        results = [Ranked(index=i, relevance_score=scores[i]) for i in best]
        for result in results if self.documents else []:
            result["document"] = Document(text=self.documents[result["index"]])
        return Ranking(id=job.id, model=job.model, results=results, usage=_usage(log[-1]))


def _vectors(log: Sequence[Event]) -> list[bytes]:
    return [vector for event in log if isinstance(event, Pooled) for vector in event.vectors]


def _as_json(vector: bytes) -> Any:
    """At once, since Python's floats take more memory than their text."""
    return msgspec.Raw(msgspec.json.encode(_floats(vector)))


def _floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def _usage(done: Event) -> PoolingUsage:
    assert isinstance(done, Done)
    return PoolingUsage(prompt_tokens=done.input_tokens, total_tokens=done.input_tokens)


BACKGROUND: dict[int | str, Any] = {202: OTHER_RESPONSES[202]}


@router.post("/v1/embeddings", response_model=Embeddings, responses=BACKGROUND)
async def embed(submitter: TenantSubmitter, body: EmbeddingBody) -> Response:
    """A vector for each input, pooled and normalized as the checkpoint states."""
    request = EmbedRequest(body.input, body.prompt_name, body.dimensions, body.cut())
    formatter = EmbeddingFormatter(base64=body.encoding_format == "base64")
    return await submitter.submit("embd", body, request, formatter)


@router.post("/v1/rerank", response_model=Ranking, responses=BACKGROUND)
@router.post("/v2/rerank", include_in_schema=False)  # where Cohere's clients send it
@router.post("/rerank", include_in_schema=False)
async def rerank(submitter: TenantSubmitter, body: RerankBody) -> Response:
    """The documents, from the most relevant to the query to the least."""
    documents = [each if isinstance(each, str) else each["text"] for each in body.documents]
    request = RerankRequest(body.query, documents, body.cut())
    formatter = RerankFormatter(body.top_n, documents if body.return_documents else [])
    return await submitter.submit("rerank", body, request, formatter)
