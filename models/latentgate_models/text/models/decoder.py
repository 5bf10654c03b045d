"""The native decoder: Llama and its relatives, dense or with experts, written over `Ops`."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from latentgate_models.ops import Batch, Experts, Ops, Span
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.models.decoder_config import DecoderConfig
from latentgate_models.text.models.decoder_weights import Layer, Projection, Weights
from latentgate_models.text.models.kv_cache import KvCache
from latentgate_models.text.models.lora import LoraSegments, lora_segments


class Decoder:
    def __init__(
        self,
        ops: Ops,
        config: DecoderConfig,
        weights: Weights,
        cache_size: CacheSize,
        context: int,
        step_tokens: int,
    ) -> None:
        self._ops, self._config, self._weights = ops, config, weights
        self._cache = KvCache(ops, config.cache_specs, cache_size)
        self._rope_table = config.rope_table(context).to(ops.device)
        self._most_rows = 1 << (step_tokens - 1).bit_length()  # with room for padding
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._buffer = lru_cache(1024)(self._rows_of_buffer)  # slicing costs as much as a kernel

    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        self._cache.copy(copies)
        ops, real = self._ops, self._ops.batch(spans)
        batch, width, vocabulary = real.padded or real, self._config.width, self._config.vocabulary
        embedded = ops.embed([t for span in spans for t in span.tokens], self._weights.embedding)
        torch.mul(embedded, self._config.embedding_scale, out=self._buffer("x", real.rows, width))
        x = self._buffer("x", batch.rows, width)  # rows never mix, so padding may hold anything
        logits = self._buffer("logits", batch.outputs.shape[0], vocabulary)
        adapters = [span.adapter for span in spans]
        segments = lora_segments(adapters, [len(span.tokens) for span in spans])
        output_segments = lora_segments(adapters, [span.outputs for span in spans])
        run = partial(self._layers, x, batch, segments, output_segments, logits)
        ops.replay((id(self), batch.shape, segments, output_segments), run)
        return logits if batch is real else logits[: real.outputs.shape[0]]

    def _layers(
        self,
        x: Tensor,
        batch: Batch,
        segments: LoraSegments,
        output_segments: LoraSegments,
        logits: Tensor,
    ) -> None:
        ops, weights = self._ops, self._weights
        for layer, kv_cache in zip(weights.layers, self._cache.layers, strict=True):
            attended = self._attend(
                self._norm(x, layer.attention_norm), layer, kv_cache, batch, segments
            )
            if layer is weights.layers[-1]:  # its keys are stored, so only outputs matter now
                if not len(logits):
                    return
                x, attended = self._take(x, "x", batch), self._take(attended, "attended", batch)
                segments = output_segments
            self._project(attended, layer.output, segments, onto=x)
            normed = self._norm(x, layer.mlp_norm)
            if isinstance(layer.mlp, Experts):
                ops.experts(normed, layer.mlp, x)
            else:
                gate_up = self._project(normed, layer.mlp.gate_up, segments)
                gated = self._buffer("gated", gate_up.shape[0], gate_up.shape[1] // 2)
                ops.swiglu(gate_up, gated)
                self._project(gated, layer.mlp.down, segments, onto=x)
        ops.linear(self._norm(x, weights.norm), weights.head, logits)

    def _attend(
        self, x: Tensor, layer: Layer, kv_cache: Tensor, batch: Batch, segments: LoraSegments
    ) -> Tensor:
        ops, config = self._ops, self._config
        qkv = self._project(x, layer.qkv, segments).view(batch.rows, -1, config.head_dim)
        q, k, v = qkv.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)
        if layer.qk_norms:
            ops.norm(q, layer.qk_norms[0], config.eps, q)
            ops.norm(k, layer.qk_norms[1], config.eps, k)
        ops.rotary(qkv[:, : -config.kv_heads], self._rope_table, batch)
        attended = self._buffer("attended", batch.rows, config.heads * config.head_dim)
        ops.attention(q, k, v, kv_cache, batch, layer.attention, attended.view(q.shape))
        return attended

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = self._buffer("normed", *x.shape)
        self._ops.norm(x, weight, self._config.eps, normed)
        return normed

    def _project(
        self, x: Tensor, by: Projection, segments: LoraSegments, onto: Tensor | None = None
    ) -> Tensor:
        out = self._buffer("projected", x.shape[0], by.columns) if onto is None else onto
        self._ops.linear(x, by.weight, out, add=onto is not None)
        for adapter, first, end in segments:
            if change := by.adapters.get(adapter):
                narrow = self._buffer("narrow", end - first, change.rank)
                change.add(self._ops, x[first:end], narrow, out[first:end])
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
