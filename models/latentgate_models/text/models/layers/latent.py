"""Multi-head latent attention over the compressed cache.

A head's keys and values are linear in one latent vector for each token. So the key projection is
absorbed into the query, all heads attend to the latents as to one KV head, and the value
projection is applied to the result.
"""

from typing import Any

import torch
from torch import Tensor

from latentgate_models.ops import Ops
from latentgate_models.text.models.layers.linear import Linear


class Latent:
    def __init__(self, ops: Ops, attention: Any) -> None:
        self._ops, self._plain = ops, attention.qk_nope_head_dim
        self._rank, self._value_dim = attention.kv_b_proj.in_features, attention.v_head_dim
        weight = attention.kv_b_proj.weight.unpack()
        if torch.equal(weight.bfloat16().to(weight), weight):
            weight = weight.bfloat16()
        heads = weight.view(-1, self._plain + self._value_dim, self._rank)
        self._keys = [ops.pack(head[: self._plain].T, exact=True) for head in heads]
        self._values = [ops.pack(head[self._plain :], exact=True) for head in heads]

    def absorb(self, q: Tensor) -> Tensor:
        """[rows, heads, (plain, rotated)] to [rows, heads, (rank, rotated)]"""
        out = q.new_empty(*q.shape[:2], self._rank + q.shape[2] - self._plain)
        out[..., self._rank :] = q[..., self._plain :]
        plain, absorbed = q[..., : self._plain].unbind(1), out[..., : self._rank].unbind(1)
        for head in zip(plain, self._keys, absorbed, strict=True):
            self._ops.linear(*head)
        return out

    def expand(self, attended: Tensor) -> Tensor:
        """[rows, heads, rank] to [rows, heads, value_dim]"""
        out = attended.new_empty(*attended.shape[:2], self._value_dim)
        for head in zip(attended.unbind(1), self._values, out.unbind(1), strict=True):
            self._ops.linear(*head)
        return out


def compress_cache(attention: Any, ops: Ops) -> None:
    """If `attention` expands latents, it hands them to the attention interface as they are."""
    projection = getattr(attention, "kv_b_proj", None)
    if not (hasattr(attention, "expand_kv") and isinstance(projection, Linear)):
        return
    if projection.loras or projection.bias is not None:  # then no one matrix can be absorbed
        return
    attention.latent = Latent(ops, attention)
    attention.expand_kv = lambda latent, rotated: (torch.cat([latent, rotated], -1), latent)
