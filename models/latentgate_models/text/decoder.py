"""The native decoder: Llama and its relatives, dense or with experts, written over `Ops`."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

import torch
from torch import Tensor

from latentgate_models.ops import Batch, Experts, Ops, Span
from latentgate_models.text.architecture import Architecture
from latentgate_models.text.model import PagedCache
from latentgate_models.text.weights import Layer, Projection, Weights

Shares = tuple[tuple[str, int, int], ...]  # (adapter, first row, end row)


class Decoder:
    def __init__(
        self,
        ops: Ops,
        shape: Architecture,
        weights: Weights,
        pages: int,
        context: int,
        step_tokens: int,
    ) -> None:
        self._ops, self._shape, self._weights = ops, shape, weights
        self._cache = PagedCache(ops, shape.cache, pages)
        self._turns = shape.turns(context).to(ops.device)
        self._most_rows = 1 << (step_tokens - 1).bit_length()  # with room for padding
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._buffer = lru_cache(1024)(self._rows_of_buffer)  # slicing costs as much as a kernel

    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        self._cache.copy(copies)
        ops, real = self._ops, self._ops.batch(spans)
        batch, width, vocabulary = real.padded or real, self._shape.width, self._shape.vocabulary
        embedded = ops.embed([t for span in spans for t in span.tokens], self._weights.embedding)
        torch.mul(embedded, self._shape.embedding_scale, out=self._buffer("x", real.rows, width))
        x = self._buffer("x", batch.rows, width)  # rows never mix, so padding may hold anything
        logits = self._buffer("logits", batch.outputs.shape[0], vocabulary)
        shares = _shares(spans, [len(span.tokens) for span in spans])
        output_shares = _shares(spans, [span.outputs for span in spans])
        run = partial(self._layers, x, batch, shares, output_shares, logits)
        ops.replay((id(self), batch.shape, shares, output_shares), run)
        return logits if batch is real else logits[: real.outputs.shape[0]]

    def _layers(
        self, x: Tensor, batch: Batch, shares: Shares, output_shares: Shares, logits: Tensor
    ) -> None:
        ops, weights = self._ops, self._weights
        for layer, pages in zip(weights.layers, self._cache.layers, strict=True):
            attended = self._attend(
                self._norm(x, layer.attention_norm), layer, pages, batch, shares
            )
            if layer is weights.layers[-1]:  # its keys are stored, so only outputs matter now
                if not len(logits):
                    return
                x, attended = self._take(x, "x", batch), self._take(attended, "attended", batch)
                shares = output_shares
            self._project(attended, layer.output, shares, onto=x)
            normed = self._norm(x, layer.mlp_norm)
            if isinstance(layer.mlp, Experts):
                ops.experts(normed, layer.mlp, x)
            else:
                gate_up = self._project(normed, layer.mlp.gate_up, shares)
                gated = self._buffer("gated", gate_up.shape[0], gate_up.shape[1] // 2)
                ops.swiglu(gate_up, gated)
                self._project(gated, layer.mlp.down, shares, onto=x)
        ops.linear(self._norm(x, weights.norm), weights.head, logits)

    def _attend(
        self, x: Tensor, layer: Layer, pages: Tensor, batch: Batch, shares: Shares
    ) -> Tensor:
        ops, shape = self._ops, self._shape
        qkv = self._project(x, layer.qkv, shares).view(batch.rows, -1, shape.head_dim)
        q, k, v = qkv.split_with_sizes([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        if layer.qk_norms:
            ops.norm(q, layer.qk_norms[0], shape.eps, q)
            ops.norm(k, layer.qk_norms[1], shape.eps, k)
        ops.rotary(qkv[:, : -shape.kv_heads], self._turns, batch)
        attended = self._buffer("attended", batch.rows, shape.heads * shape.head_dim)
        ops.attention(q, k, v, pages, batch, layer.attention, attended.view(q.shape))
        return attended

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = self._buffer("normed", *x.shape)
        self._ops.norm(x, weight, self._shape.eps, normed)
        return normed

    def _project(
        self, x: Tensor, by: Projection, shares: Shares, onto: Tensor | None = None
    ) -> Tensor:
        out = self._buffer("projected", x.shape[0], by.columns) if onto is None else onto
        self._ops.linear(x, by.weight, out, add=onto is not None)
        for adapter, first, end in shares:
            if change := by.adapters.get(adapter):
                narrow = self._buffer("narrow", end - first, change.rank)
                self._ops.linear(x[first:end], change.down, narrow)
                self._ops.linear(narrow, change.up, out[first:end], add=True)
        return out

    def _take(self, x: Tensor, name: str, batch: Batch) -> Tensor:
        taken = self._buffer(f"{name} of outputs", len(batch.outputs), x.shape[1])
        self._ops.take(x, batch.outputs, taken)
        return taken

    def _rows_of_buffer(self, name: str, rows: int, width: int) -> Tensor:
        """[rows, width], always at the same address."""
        if (name, width) not in self._buffers:
            shape, ops = (self._most_rows, width), self._ops
            self._buffers[name, width] = torch.empty(shape, dtype=ops.dtype, device=ops.device)
        return self._buffers[name, width][:rows]


def _shares(spans: Sequence[Span], rows: list[int]) -> Shares:
    shares, first = [], 0
    for adapter, group in groupby(zip(spans, rows, strict=True), lambda pair: pair[0].adapter):
        end = first + sum(count for _, count in group)
        if adapter and end > first:
            shares.append((adapter, first, end))
        first = end
    return tuple(shares)
