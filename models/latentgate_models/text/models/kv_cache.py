"""The cache's memory, laid out from each layer's cache spec."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from latentgate_models.ops import Ops, Span, StateSlots
from latentgate_models.text.core.cache_spec import AttentionSpec, CacheSize, CacheSpec, StateSpec

SMALLEST = CacheSize(1, states=1)


def dry_span(span: Span, size: CacheSize = SMALLEST) -> Span:
    """For a pass whose results nobody reads: in a cache of that size, it uses only number 0."""
    return span._replace(
        window_table=[0] * len(span.block_table) if size.window_blocks else (),
        state=StateSlots(-1, ((len(span.tokens), 0),)) if size.states else None,
    )


class KvCache:
    """`layers[i]` is the memory for `specs[i]`, as `Ops.attention` or a recurrent operation takes
    it. An `OpaqueSpec` has none."""

    def __init__(self, ops: Ops, specs: Sequence[CacheSpec], size: CacheSize) -> None:
        self.layers: list[Tensor] = [Tensor()] * len(specs)
        self._copied: list[Tensor] = []
        # Layers of one spec are one tensor, so that a block is copied for all of them at once.
        for spec, count in Counter(specs).items():
            if isinstance(spec, StateSpec):
                tensor = ops.recurrent_states(count, size.states, spec.shape)
            elif not isinstance(spec, AttentionSpec):
                continue
            elif spec.window and size.window_blocks:
                tensor = ops.kv_cache(count, size.window_blocks, spec.kv_heads, spec.head_dim)
            else:
                tensor = ops.kv_cache(count, size.blocks, spec.kv_heads, spec.head_dim)
                self._copied.append(tensor)
            indices = (i for i, each in enumerate(specs) if each == spec)
            for i, layer in zip(indices, tensor, strict=True):
                self.layers[i] = layer

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            if source != target:
                for tensor in self._copied:
                    tensor[:, target] = tensor[:, source]
