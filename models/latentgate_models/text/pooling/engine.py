"""The engine for pooling models. The inputs of many requests share each step."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from latentgate_models.contract import (
    Done,
    Event,
    Failed,
    Job,
    LoadError,
    ModelInfo,
    RequestError,
    model_kind,
)
from latentgate_models.contract.pooling import EmbedRequest, Pooled, RerankRequest
from latentgate_models.loader.checkpoint import loading
from latentgate_models.ops import Ops
from latentgate_models.text.limits import Limits
from latentgate_models.text.pooling.config import read_pooling_config
from latentgate_models.text.pooling.head import Head
from latentgate_models.text.pooling.inputs import Input, PoolingTokenizer
from latentgate_models.text.pooling.network import PoolingNetwork

STEP_FACTOR = 4  # of `--step-tokens`, since no stream waits between two steps
NOT_FINITE = Failed(422, "The model's output is not a number.")


@dataclass(eq=False)
class PreparedRequest:
    job: Job
    waiting: deque[Input]
    tokens: int  # of all its inputs
    dimensions: int


class PoolingEngine:
    def __init__(self, folder: Path, ops: Ops, limits: Limits) -> None:
        config = read_pooling_config(folder)
        self.network, self._head = PoolingNetwork(config, ops), Head(config, ops)
        positions = limits.context(self.network.positions)
        self._tokenizer = PoolingTokenizer(config, positions, self.network.vocabulary)
        self.info = ModelInfo(config.kind, limits.max_sequences, self._tokenizer.length)
        self._step_tokens = STEP_FACTOR * limits.step_tokens
        self._tenants: dict[str, deque[PreparedRequest]] = {}  # in the order of their turns
        self._width = self._compute([Input([0])]).shape[1]
        self._dimensions = min(config.dimensions or self._width, self._width)
        if config.kind == "rerank" and self._width != 1:
            raise LoadError(f"{folder} has {self._width} labels, but a reranker has one")

    def prepare(self, job: Job, log: Sequence[Event]) -> PreparedRequest:
        request, kind = job.request, self.info.kind
        if not isinstance(request, EmbedRequest | RerankRequest) or kind != model_kind(request):
            raise RequestError(f"{job.model!r} is a model for {kind}.", "model")
        dimensions = getattr(request, "dimensions", None) or self._dimensions
        if dimensions > self._width:
            raise RequestError(f"This model has {self._width} dimensions.", "dimensions")
        inputs = self._tokenizer.encode(request)
        logged = sum(len(event.vectors) for event in log if isinstance(event, Pooled))
        tokens = sum(len(each.tokens) for each in inputs)
        return PreparedRequest(job, deque(inputs[logged:]), tokens, dimensions)

    def add(self, prepared: PreparedRequest) -> None:
        self._tenants.setdefault(prepared.job.tenant, deque()).append(prepared)

    def cancel(self, job_id: str) -> None:
        for prepared in self._requests():
            if prepared.job.id == job_id:
                self._remove(prepared)

    def room(self) -> int:
        """None while two steps' worth of tokens wait, so that other workers take what follows."""
        waiting = 0
        for each in (each for prepared in self._requests() for each in prepared.waiting):
            if (waiting := waiting + len(each.tokens)) > 2 * self._step_tokens:
                return 0
        return max(self.info.capacity - len(self._requests()), 0)

    def backlogged(self) -> set[str]:
        return {tenant for tenant, own in self._tenants.items() if len(own) >= self.info.capacity}

    def step(self) -> list[tuple[str, Event]]:
        batch, vectors = list(self._schedule()), defaultdict(list)
        computed = self._compute([each for _, each in batch]).cpu() if batch else Tensor()
        for (prepared, _), vector in zip(batch, computed, strict=True):
            vectors[prepared].append(vector)
        events: list[tuple[str, Event]] = []
        for prepared in self._requests():
            own = [self._event(prepared, vectors[prepared])] if prepared in vectors else []
            if own == [NOT_FINITE] or not prepared.waiting:
                own += [] if own == [NOT_FINITE] else [Done(prepared.tokens)]
                self._remove(prepared)
            events += [(prepared.job.id, event) for event in own]
        return events

    def _schedule(self) -> Iterator[tuple[PreparedRequest, Input]]:
        """Tenants take turns, an input at a time, and so do each one's jobs."""
        budget = self._step_tokens
        while budget > 0:
            owing = (t for t, own in self._tenants.items() if any(each.waiting for each in own))
            if (tenant := next(owing, None)) is None:
                return
            own = self._tenants[tenant] = self._tenants.pop(tenant)
            while not own[0].waiting:
                own.rotate(-1)
            prepared, each = own[0], own[0].waiting.popleft()
            own.rotate(-1)
            budget -= len(each.tokens)
            yield prepared, each

    @torch.inference_mode()
    def _compute(self, inputs: list[Input]) -> Tensor:
        return self._head(self.network.forward(inputs), [each.prompt for each in inputs])

    def _event(self, prepared: PreparedRequest, vectors: list[Tensor]) -> Event:
        rows = torch.stack(vectors)[:, : prepared.dimensions]
        if self._head.normalizes and prepared.dimensions < self._width:
            rows = normalize(rows)
        if not rows.isfinite().all():
            return NOT_FINITE
        return Pooled([row.tobytes() for row in rows.numpy().astype("<f4")])

    def _requests(self) -> list[PreparedRequest]:
        return [prepared for own in self._tenants.values() for prepared in own]

    def _remove(self, prepared: PreparedRequest) -> None:
        own = self._tenants[prepared.job.tenant]
        own.remove(prepared)
        if not own:
            del self._tenants[prepared.job.tenant]


def load_pooling_engine(folder: Path, ops: Ops, limits: Limits) -> PoolingEngine:
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    with loading(folder):
        return PoolingEngine(folder, ops, limits)
