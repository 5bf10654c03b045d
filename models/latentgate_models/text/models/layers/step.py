"""How a replaced layer reaches the step's batch and its own cache."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from latentgate_models.ops import Batch, Ops, Span
from latentgate_models.text.core.cache_spec import CacheSpec
from latentgate_models.text.models.kv_cache import SMALLEST, KvCache, dry_span
from latentgate_models.text.models.lora import LoraSegments, lora_segments


class Step:
    """One for each network, held by all its replaced layers.

    A layer's input is [1, rows, width]: the rows of `batch`. A pass may be recorded and replayed
    for another batch of the same shape, so only operations may look into `batch`.
    """

    batch: Batch
    lora_segments: dict[int, LoraSegments]  # by the number of a layer's rows
    long_rope: Tensor  # [rows], each span's flag

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.specs: dict[Hashable, CacheSpec] = {}  # in the order that layers first asked
        self._caches: dict[Hashable, Any] | None = None

    @property
    def bound(self) -> bool:
        return self._caches is not None

    def begin(self, spans: Sequence[Span]) -> None:
        self.batch = self.ops.batch(spans if self.bound else [dry_span(span) for span in spans])
        adapters = [span.adapter for span in spans]
        counts = [span.outputs for span in spans], [len(span.tokens) for span in spans]
        self.lora_segments = {sum(rows): lora_segments(adapters, rows) for rows in counts}

    def cache(self, layer: Hashable, spec: CacheSpec) -> Any:
        """The layer's entry of `KvCache.layers`. Until `bind`, this notes `spec` and lends one."""
        if self._caches is not None:
            return self._caches[layer]
        self.specs[layer] = spec
        return KvCache(self.ops, [spec], SMALLEST).layers[0]

    def bind(self, cache: KvCache) -> None:
        """`cache` was laid out from `specs`."""
        self._caches = dict(zip(self.specs, cache.layers, strict=True))
