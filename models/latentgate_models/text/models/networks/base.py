"""What all the ways to run one of transformers' networks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from latentgate_models.ops import Ops, Span
from latentgate_models.text.core.cache_spec import CacheSize, CacheSpec
from latentgate_models.text.models.kv_cache import KvCache
from latentgate_models.text.models.layers.replace import replace_rowwise_layers, text_modules
from latentgate_models.text.models.layers.step import Step
from latentgate_models.text.models.lora import Adapter


class Network(ABC):
    """A `Model` once `allocate` has been called. It takes `network` over."""

    short_context: int | None = None  # with LongRoPE, longer sequences need `Span.long_rope`

    def __init__(self, network: Any, ops: Ops, adapters: Mapping[str, Adapter]) -> None:
        self._network, self._step = network.requires_grad_(False).eval(), Step(ops)
        replace_rowwise_layers(network, self._step, adapters)
        self._text = text_modules(network)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return list(self._step.specs.values())

    def allocate(self, size: CacheSize) -> Self:
        self._cache = KvCache(self._step.ops, list(self._step.specs.values()), size)
        self._step.bind(self._cache)
        return self

    @abstractmethod
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor: ...

    def _dry_run(self) -> None:
        """Each layer says what it caches."""
        self.forward([Span([0, 1, 2], 0, [0], 2)], [])

    def _begin(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> None:
        if copies:
            self._cache.copy(copies)
        self._step.begin(spans)
