"""The operations on a GPU. None waits for the device, except those that return Python values."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from latentgate_models.ops import Attention, Batch, ExpertMlps, Logprobs, SamplingRow, Span, Weight
from latentgate_models.ops.cuda import planning, rowwise, sampling
from latentgate_models.ops.cuda.attention import kv_cache as cache_layout
from latentgate_models.ops.cuda.attention.paged import attention
from latentgate_models.ops.cuda.graph_capture import WARMUP_RUNS, CudaGraphs
from latentgate_models.ops.cuda.matmul import fp8, packing, unpacking
from latentgate_models.ops.cuda.matmul.linear import linear
from latentgate_models.ops.cuda.matmul.moe import fused_moe
from latentgate_models.ops.cuda.memory import spare_bytes
from latentgate_models.ops.cuda.recurrent import CudaRecurrentOps
from latentgate_models.ops.cuda.transfer import download, upload
from latentgate_models.ops.formats import Matrix, Quantized, parts_of
from latentgate_models.ops.rounding import Precision, round_weight

WORKING_BYTES = 4 << 30  # left beside the KV cache, for activations, sampling and graphs
LOGPROB_ROWS = 256  # at once, since each becomes two rows of float32


class CudaOps(CudaRecurrentOps):
    block_size = planning.BLOCK_SIZE

    def __init__(
        self,
        device: str = "cuda",
        dtype: torch.dtype = torch.bfloat16,
        memory_fraction: float = 1.0,
        quantize: Precision = "auto",
        fp8_cache: bool = False,
        invariant_kernels: bool = True,
    ) -> None:
        """`device` must be the current one. The model may use `memory_fraction` of it."""
        super().__init__(device, dtype)
        self._memory_fraction, self._precision = memory_fraction, quantize
        self._cache_dtype = cache_layout.FP8 if fp8_cache else dtype
        self.invariant_kernels = invariant_kernels
        self._planner, self._graphs = planning.Planner(self.device), CudaGraphs(self.device)
        self._padded = self._invariant = False  # the latest batch
        self._sampled = torch.zeros(1, dtype=torch.int32, device=self.device)

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Weight:
        parts = [self._pack_part(part, exact) for part in parts_of(weight)]
        bias = None if bias is None else bias.detach().to(self.device, self.dtype).contiguous()
        if len(parts) == 1 and not parts[0].layout.bits:
            return parts[0].tensors.codes, bias
        return packing.PackedMatrix(tuple(parts), weight.shape), bias

    def _pack_part(self, weight: Tensor | Quantized, exact: bool) -> packing.Part:
        if isinstance(weight, Tensor):
            weight = round_weight(
                weight.detach().to(self.device), "none" if exact else self._precision
            )
        if isinstance(weight, Tensor):
            return packing.plain_part(weight.to(self.dtype))
        fp8_rows = fp8.HAS_FP8 and not exact and self._precision not in ("none", "bf16")
        return packing.quantized_part(weight, self.device, fp8_rows)

    def cache_bytes(self) -> int:
        return max(spare_bytes(self.device, self._memory_fraction) - WORKING_BYTES, 0)

    def kv_cache(self, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
        shape = layers, count, *cache_layout.cache_shape(kv_heads, head_dim, self._cache_dtype)
        return torch.zeros(shape, dtype=self._cache_dtype, device=self.device)

    def batch(self, spans: Sequence[Span]) -> Batch:
        batch = self._planner.batch(spans)
        self._padded = batch.padded is not None and batch.padded.shape is not None
        self._invariant = any(span.invariant for span in spans)
        return batch

    def capture_batches(self, rows: int, context: int) -> Iterator[list[Span]]:
        for spans in planning.capture_batches(rows, context):
            yield from [spans] * WARMUP_RUNS
            if self.invariant_kernels:
                yield from [[span._replace(invariant=True) for span in spans]] * WARMUP_RUNS

    def replay(self, key: Hashable, forward: Callable[[], None]) -> None:
        if self._padded:
            self._graphs.run(key, forward)
        else:
            forward()

    def trace(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        return self._graphs.trace(key, forward, planning.GRAPH_ROWS) if self._padded else forward()

    def token_ids(self, tokens: list[int]) -> Tensor:
        sent = upload(np.array(tokens, np.int64), self.device)
        if min(tokens) >= 0:
            return sent
        return torch.where(sent < 0, self._sampled[(~sent).clamp(min=0)].clamp(min=0), sent)

    def embed(self, tokens: list[int] | Tensor, table: Weight) -> Tensor:
        if isinstance(tokens, Tensor):
            sent = tokens.int().contiguous()
        else:
            sent = upload(np.array(tokens, np.int32), self.device)
        if isinstance(table[0], Tensor):
            return rowwise.embed(sent, self._sampled, table[0])
        return unpacking.embed(sent, self._sampled, table[0], self.dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        rowwise.norm(x, weight, eps, out)

    def linear(self, x: Tensor, weight: Weight, out: Tensor, add: bool = False) -> None:
        matrix, bias = weight
        if not len(x):
            return
        if isinstance(matrix, Tensor):
            linear(x, packing.plain_part(matrix), out, bias, add, self._invariant)
            return
        for part, own in packing.placed_parts(matrix):
            linear(x, part, out[:, own], None if bias is None else bias[own], add, self._invariant)

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        rowwise.swiglu(gate_up, out)

    def take(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def rotary(self, x: Tensor, rope_table: Tensor, batch: Batch) -> None:
        rowwise.rotary(x, rope_table, batch.positions)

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
        attention(q, k, v, kv_cache, batch.plan_for(config.window), config, out, self._invariant)

    def routed_experts(
        self, x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor
    ) -> None:
        fused_moe(x, chosen, topk_weights, mlps, out, self._invariant)

    def sample(self, logits: Tensor, rows: Sequence[SamplingRow]) -> list[int]:
        return sampling.sample(logits, rows, self._invariant).tolist() if rows else []

    def sample_async(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Callable[[], list[int]]:
        self._sampled = sampling.sample(logits, rows, self._invariant)
        return download(self._sampled)

    def logprobs(
        self, logits: Tensor, rows: list[int], tokens: list[int], top: int
    ) -> list[Logprobs]:
        results = []
        for i in range(0, len(rows), LOGPROB_ROWS):
            part = slice(i, i + LOGPROB_ROWS)
            results += super().logprobs(logits, rows[part], tokens[part], top)
        return results
