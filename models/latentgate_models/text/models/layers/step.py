"""How a replaced layer reaches the step's batch and its own cache."""

from collections.abc import Hashable, Sequence
from typing import Any

from latentgate_models.ops import Batch, Ops, Span
from latentgate_models.text.core.cache_spec import CacheSpec
from latentgate_models.text.models.kv_cache import SMALLEST, KvCache, dry_span


class Step:
    """One for each network, held by all its replaced layers.

    A layer's input is [1, rows, width]: the rows of `batch`. A pass may be recorded and replayed
    for another batch of the same shape, so only operations may look into `batch`.
    """

    batch: Batch

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.specs: dict[Hashable, CacheSpec] = {}  # in the order that layers first asked
        self._caches: dict[Hashable, Any] | None = None

    def begin(self, spans: Sequence[Span]) -> None:
        dry = self._caches is None
        self.batch = self.ops.batch([dry_span(span) for span in spans] if dry else spans)

    def cache(self, layer: Hashable, spec: CacheSpec) -> Any:
        """The layer's entry of `KvCache.layers`. Until `bind`, this notes `spec` and lends one."""
        if self._caches is not None:
            return self._caches[layer]
        self.specs[layer] = spec
        return KvCache(self.ops, [spec], SMALLEST).layers[0]

    def bind(self, cache: KvCache) -> None:
        """`cache` was laid out from `specs`."""
        self._caches = dict(zip(self.specs, cache.layers, strict=True))
