"""Tensor parallelism beneath any back end, over `torch.distributed`'s default group.

Each rank keeps a share of every weight's columns and of the KV heads, computes those outputs, and
gathers the others'. No sum is split among ranks, so any format can be divided, and batch-invariant
kernels stay so. All ranks must call the same operations in the same order.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from latentgate_models.ops import Attention, Batch, ExpertMlps, Weight
from latentgate_models.ops.formats import Matrix, concatenate, parts_of

if TYPE_CHECKING:
    from latentgate_models.ops.reference import ReferenceOps as Backend
else:
    Backend = object

B = TypeVar("B")


def tensor_parallel(backend: type[B]) -> type[B]:
    return cast(type[B], type(f"TensorParallel{backend.__name__}", (_Sharding, backend), {}))


class _Sharding(Backend):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        # By a packed weight's id: the weight, which keeps that id taken, and its own columns.
        self._shards: dict[int, tuple[Weight, int]] = {}
        super().__init__(*arguments, **options)

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Weight:
        """Routers, adapters, and weights whose columns do not divide evenly are on every rank."""
        own, left = divmod(weight.shape[-2], self._ranks)
        if exact or left:
            return super().pack(weight, bias, exact)
        columns = torch.arange(own) + self._rank * own
        bias = None if bias is None else bias[..., columns]
        packed = super().pack(_select_columns(weight, columns), bias)
        self._shards[id(packed)] = packed, own
        return packed

    def can_draft(self) -> bool:
        return False  # each rank would time the copy, and they might decide differently

    def cache_bytes(self) -> int:
        least = torch.tensor(super().cache_bytes(), device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def kv_cache(self, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
        own = kv_heads // math.gcd(kv_heads, self._ranks)
        return super().kv_cache(layers, count, own, head_dim)

    def replay(self, key: Hashable, forward: Callable[[], None]) -> None:
        """A CUDA graph can hold NCCL's collectives, but a CPU's recording cannot hold gloo's."""
        return forward() if self.device.type == "cpu" else super().replay(key, forward)

    def trace(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        return forward() if self.device.type == "cpu" else super().trace(key, forward)

    def embed(self, tokens: Any, table: Weight) -> Tensor:
        if not (own := self._own_columns(table)):
            return super().embed(tokens, table)
        local: Any = tokens % own if isinstance(tokens, Tensor) else [t % own for t in tokens]
        ours = torch.as_tensor(tokens, device=self.device) // own == self._rank
        dist.all_reduce(rows := torch.where(ours[:, None], super().embed(local, table), 0))
        return rows

    def linear(self, x: Tensor, weight: Weight, out: Tensor, add: bool = False) -> None:
        if not (len(x) and self._own_columns(weight)):
            return super().linear(x, weight, out, add)
        own = self._share(out, self._ranks)
        super().linear(x, weight, own := own.contiguous() if add else own.new_empty(own.shape), add)
        return self._gather(own, out)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_cache: Tensor,
        batch: Batch,
        config: Attention,
        out: Tensor,
    ) -> None:
        """With fewer KV heads than ranks, several ranks compute the same ones."""
        if (shares := math.gcd(k.shape[1], self._ranks)) == 1:
            return super().attention(q, k, v, kv_cache, batch, config, out)
        if config.sinks is not None:
            config = replace(config, sinks=self._share(config.sinks[None], shares)[0])
        q, k, v = (self._share(each, shares) for each in (q, k, v))
        super().attention(q, k, v, kv_cache, batch, config, own := out.new_empty(q.shape))
        return self._gather(own, out)

    def routed_experts(
        self, x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor
    ) -> None:
        """Every expert is split, so the ranks have equal work however the rows are routed."""

        def activation(own: Tensor) -> Tensor:
            self._gather(own, up := own.new_empty(len(own), own.shape[1] * self._ranks))
            if mlps.activation:
                return mlps.activation(up)
            self.swiglu(up, gated := up.new_empty(len(up), up.shape[1] // 2))
            return gated

        columns = self._own_columns(mlps.up)
        local = mlps._replace(columns=columns, activation=activation) if columns else mlps
        if not self._own_columns(mlps.down):
            return super().routed_experts(x, chosen, topk_weights, local, out)
        own = self._share(out, self._ranks).contiguous()
        super().routed_experts(x, chosen, topk_weights, local, own)
        return self._gather(own, out)

    def _own_columns(self, weight: Weight) -> int:
        """0 for a weight that every rank has whole."""
        return self._shards.get(id(weight), (None, 0))[1]

    def _share(self, whole: Tensor, shares: int) -> Tensor:
        """This rank's part of the second axis."""
        return whole.unflatten(1, (shares, -1))[:, self._rank % shares]

    def _gather(self, own: Tensor, out: Tensor) -> None:
        """Fills `out` with every rank's `_share` of it."""
        every = own.new_empty(self._ranks, *own.shape)
        dist.all_gather(list(every), own.contiguous())
        shares = out.unflatten(1, (-1, own.shape[1]))  # [rows, shares, ...]
        shares.copy_(every[: shares.shape[1]].transpose(0, 1))


def _select_columns(weight: Matrix, columns: Tensor) -> Matrix:
    """A copy, so that the rest is freed. Of a mapped file, the rest is never read."""
    selected, first = [], 0
    for part in parts_of(weight):
        *experts, count, _ = part.shape
        if len(own := columns[(columns >= first) & (columns < first + count)] - first):
            selected.append(part[(slice(None), own) if experts else (own,)])
        first += count
    return concatenate(selected)
