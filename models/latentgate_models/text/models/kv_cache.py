"""The KV cache's memory, laid out from each layer's cache spec."""

from collections import Counter
from collections.abc import Sequence

from latentgate_models.ops import Ops
from latentgate_models.text.core.cache_spec import CacheSpec


class KvCache:
    """`layers[layer]` is what `Ops.attention` takes."""

    def __init__(self, ops: Ops, specs: Sequence[CacheSpec], blocks: int) -> None:
        # Layers of one shape are one tensor, so that a block is copied for all of them at once.
        shapes = [(spec.kv_heads, spec.head_dim) for spec in specs]
        self._tensors = {
            shape: ops.kv_cache(layers, blocks, *shape) for shape, layers in Counter(shapes).items()
        }
        unused = {shape: iter(tensor) for shape, tensor in self._tensors.items()}
        self.layers = [next(unused[shape]) for shape in shapes]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            if source != target:
                for tensor in self._tensors.values():
                    tensor[:, target] = tensor[:, source]
