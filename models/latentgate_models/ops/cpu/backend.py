"""The operations, as calls of the kernels."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentgate_models.cgroup import usable_cores
from latentgate_models.contract import LoadError
from latentgate_models.ops import Attention, Batch, ExpertMlps, Experts, Logprobs, SamplingRow, Span
from latentgate_models.ops.cpu.draft import DraftWeights
from latentgate_models.ops.cpu.kernels import attention, matmul, moe, quantized, rowwise, sampling
from latentgate_models.ops.cpu.kernels.attention import (
    KV_TILE,
    KV_TILE_BLOCKS,
    Q_TILE,
    SHARED_PREFIX_ROWS,
)
from latentgate_models.ops.cpu.kv_cache import allocate, views
from latentgate_models.ops.cpu.packing import PAIRS, Packed, pack
from latentgate_models.ops.cpu.quantized.int16 import WINOGRAD, Int16Panels
from latentgate_models.ops.cpu.quantized.packing import QuantizedPanels
from latentgate_models.ops.cpu.recurrent import CpuRecurrentOps
from latentgate_models.ops.cpu.runtime.compiler import Argument
from latentgate_models.ops.cpu.runtime.memory import Arena, Workspace
from latentgate_models.ops.cpu.runtime.program import Program
from latentgate_models.ops.cpu.runtime.thread_pool import ThreadPool
from latentgate_models.ops.cpu.runtime.trace import Tracer
from latentgate_models.ops.cpu.tile import PANEL, TILE_ROWS
from latentgate_models.ops.cpu.vector import HAS_BF16, LANES
from latentgate_models.ops.formats import Matrix
from latentgate_models.ops.rounding import Precision

TASK_ROWS = 128  # of one task: they stay in the L2 cache while panels stream past
PROGRAMS = 128  # recordings that are kept
GAP = 64  # rows between two threads' scratch, or each one's prefetcher would take the other's lines
NO_FLOATS = np.empty(0, np.float32)

Rows = Tensor | np.ndarray


class Plan(NamedTuple):
    q_tiles: np.ndarray  # [query tiles + 1], where each starts among the rows
    offsets: np.ndarray  # [rows + 1], where each one's block table starts
    block_tables: np.ndarray  # the spans' block block_tables, end to end


class CpuOps(CpuRecurrentOps):
    block_size = PANEL
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, threads: int | None = None, quantize: Precision = "none") -> None:
        if quantize == "bf16" and not HAS_BF16:
            raise LoadError("--quantize bf16 needs a CPU with AVX-512 BF16: leave it out")
        self._pool = _thread_pool(threads or usable_cores())
        self.threads, self.precision = self._pool.threads, quantize
        self._cache_dtypes: Counter[torch.dtype] = Counter()  # how many weights call for each
        self._weights, self._draft = Arena(), DraftWeights(self._pool.threads)
        self._programs: dict[Hashable, Program] = {}
        self._tracer = Tracer(self._pool.run)
        self._workspace = Workspace(moved=self._forget_recordings)
        self._recording: Program | None = None

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Packed:
        packed = pack(weight, bias, "none" if exact else self.precision, self._weights, self._pool)
        if not exact:
            self._cache_dtypes[packed.parts[0].cache_dtype] += math.prod(weight.shape)
        self._draft.count(packed := packed._replace(exact=exact))
        return packed

    def can_draft(self) -> bool:
        return self._draft.worth_trying()

    def drafting(self) -> AbstractContextManager[None]:
        return self._draft.in_use()

    def drop_draft(self) -> None:
        self._draft = DraftWeights(self._pool.threads)
        self._forget_recordings()

    def cache_bytes(self) -> int:
        return 1 << 30

    def kv_cache(self, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
        """It follows most of the weights so far, so that a draft model has no say."""
        usual = PAIRS if self.precision == "bf16" else torch.float32
        dtype = max(self._cache_dtypes, key=self._cache_dtypes.__getitem__, default=usual)
        return allocate(dtype, layers, count, kv_heads, head_dim)

    def batch(self, spans: Sequence[Span]) -> Batch:
        positions: list[int] = []
        outputs: list[int] = []
        q_tiles: list[int] = []
        offsets: list[int] = []
        block_tables: list[int] = []
        prefix: list[int] = []  # the blocks that the last span starts with
        for tokens, start, block_table, wanted, *_ in spans:
            first, count = len(positions), len(tokens)
            cuts = range(first + Q_TILE - start % Q_TILE, first + count, Q_TILE)
            same_prefix = start >= KV_TILE and block_table[:KV_TILE_BLOCKS] == prefix
            if cuts or not same_prefix or first + count - q_tiles[-1] > SHARED_PREFIX_ROWS:
                q_tiles += first, *cuts
            positions += range(start, start + count)
            outputs += range(first + count - wanted, first + count)
            offsets += [len(block_tables)] * count
            block_tables += block_table
            prefix = block_table[:KV_TILE_BLOCKS]
        hold = self._workspace.hold
        # Its length is no part of the shape, so kernels get all the buffer.
        self._workspace.whole("block_tables", len(block_tables))[: len(block_tables)] = block_tables
        plan = Plan(
            hold("q_tiles", [*q_tiles, len(positions)]),
            hold("offsets", [*offsets, 0]),
            self._workspace.whole("block_tables", 0),
        )
        window_plan, states = None, self._state_plan(spans)
        if window_tables := [block for span in spans for block in span.window_table]:
            hold("window_tables", window_tables)
            window_plan = plan._replace(block_tables=self._workspace.whole("window_tables", 0))
        return Batch(
            len(positions),
            torch.from_numpy(hold("positions", positions)),
            torch.from_numpy(hold("outputs", outputs)),
            plan,
            shape=(
                len(positions),
                len(outputs),
                len(q_tiles),
                bool(window_plan),
                states and len(spans),
            ),
            window_plan=window_plan,
            states=states,
        )

    def replay(self, key: Hashable, forward: Callable[[], None]) -> None:
        key = key, self._draft.active
        if not (program := self._programs.pop(key, None)):
            program = self._recording = Program(self._workspace.encoded)
            try:
                forward()
            finally:
                self._recording = None
        self._programs[key] = program
        if len(self._programs) > PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._pool.run(program)

    def trace(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        return self._tracer.run((key, self._draft.active), forward)

    def embed(self, tokens: list[int], table: Packed) -> Tensor:
        return table.columns(tokens)

    def norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._launch(
            rowwise.norm if x.ndim == 2 else rowwise.head_norm, x.shape[0], x, weight, eps, out
        )

    def linear(self, x: Tensor, weight: Packed, out: Tensor, add: bool = False) -> None:
        narrow = out.shape[1] <= (self._pool.threads - 1) * PANEL  # then its rows are split instead
        self._grouped_matmul(
            x,
            _row_groups(x.shape[0], 2 * TILE_ROWS if narrow else TASK_ROWS),
            weight,
            out,
            add,
        )

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        self._launch(rowwise.swiglu, out.shape[0], gate_up, out)

    def take(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._launch(rowwise.take, out.shape[0], x, rows, out)

    def rotary(self, x: Tensor, rope_table: Tensor, batch: Batch) -> None:
        self._launch(rowwise.rotary, batch.rows, x, rope_table, batch.positions)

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
        cache, kv_heads = views(kv_cache, k.shape[2], v.shape[2]), kv_cache.shape[1]
        assert k.shape[1] == kv_heads, "kernels check no bounds"
        tasks, rows = kv_heads * (len(batch.plan.q_tiles) - 1), Q_TILE * q.shape[1] // kv_heads
        width = math.ceil(max(k.shape[2], v.shape[2]) / PANEL) * PANEL
        shape = self._pool.threads, rows + GAP, KV_TILE + PANEL + 2 * width + LANES
        scratch = self._workspace.array("attention", *shape)
        operands = scratch.view(cache.keys.dtype)
        paged: tuple[Argument, ...] = *cache, batch.positions, *batch.plan_for(config.window)
        self._launch(attention.store_kv, tasks, k, v, *paged, operands)
        sinks = NO_FLOATS if config.sinks is None else config.sinks
        reach = config.window or 2**40, config.chunked
        horizons = batch.positions if config.horizons is None else config.horizons
        settings = horizons, float(config.scale), *reach, float(config.soft_cap or 0), sinks
        self._launch(
            attention.attend, tasks, q, *paged, *settings, out, scratch, operands, (WINOGRAD,)
        )

    def experts(self, x: Tensor, experts: Experts, out: Tensor) -> None:
        rows, array = x.shape[0], self._workspace.array
        logits = array("router", rows, experts.count)
        topk_weights = array("topk_weights", rows, experts.chosen)
        chosen = array("chosen", rows, experts.chosen, dtype=np.int32)
        self._grouped_matmul(x, _row_groups(rows, 2 * TILE_ROWS), experts.router, logits, False)
        self._launch(moe.topk_softmax, rows, logits, experts.normalize, chosen, topk_weights)
        mlps = ExpertMlps(experts.gate_up, experts.down, experts.count, 2 * experts.down.depth)
        self.routed_experts(x, chosen, topk_weights, mlps, out)

    def routed_experts(
        self, x: Tensor, chosen: Rows, topk_weights: Rows, mlps: ExpertMlps, out: Tensor
    ) -> None:
        (rows, width), pairs, floats = x.shape, math.prod(chosen.shape), self._workspace.array
        ints = partial(floats, dtype=np.int32)
        sources, groups = ints("sources", pairs), ints("groups", min(mlps.total, pairs), 3)
        sorted_rows = floats("sorted", pairs, width)
        self._launch(moe.sort_by_expert, 1, chosen, ints("cursors", mlps.total), groups, sources)
        self._launch(rowwise.take, pairs, x, sources, sorted_rows)
        gated: Rows
        if mlps.activation:
            up = x.new_empty(pairs, mlps.columns)
            self._grouped_matmul(sorted_rows, groups, mlps.up, up, False)
            gated = mlps.activation(up).contiguous()
        else:
            gate_up = floats("gate_up", pairs, mlps.columns)
            gated = floats("gated", pairs, mlps.down.depth)
            self._grouped_matmul(sorted_rows, groups, mlps.up, gate_up, False)
            self._launch(rowwise.swiglu, pairs, gate_up, gated)
        self._grouped_matmul(gated, groups, mlps.down, sorted_rows, False)
        self._launch(moe.weighted_sum, rows, sorted_rows, chosen, topk_weights, out)

    def sample(self, logits: Tensor, rows: Sequence[SamplingRow]) -> list[int]:
        integers, penalties, masks, end = [], [], list[np.ndarray](), 0
        for params in rows:
            start, mask = end, -1
            if params.penalties:
                penalties.append(params.penalties)
                end += len(params.penalties.tokens)
            if params.allowed is not None:
                mask = len(masks)
                masks.append(params.allowed)
            integers.append((params.row, params.top_k, start, end, mask, 0))
        array, ints = self._workspace.array, partial(self._workspace.array, dtype=np.int32)
        table, floats = ints("sampling", len(rows), 6), array("settings", len(rows), 4)
        if rows:
            table[:] = integers
            floats[:] = [(row.uniform, row.temperature, row.top_p, row.min_p) for row in rows]
        joined: Any = map(np.concatenate, zip(*penalties, strict=True))
        self._launch(
            sampling.sample,
            *(len(rows), logits, table, floats),
            *(joined if penalties else (ints("no ints", 0), *[array("no floats", 0)] * 2)),
            np.stack(masks) if masks else ints("no ints", 1, 0),
            self._vocabulary_rows(logits),
        )
        return table[:, 5].tolist()

    def logprobs(
        self, logits: Tensor, rows: list[int], tokens: list[int], top: int
    ) -> list[Logprobs]:
        ids = self._workspace.array("likeliest", len(rows), 1 + top, dtype=np.int32)
        ids[:, 0], values = tokens, self._workspace.array("logprobs", *ids.shape)
        scored = self._workspace.hold("scored", rows)
        arguments = logits, scored, ids, values, self._vocabulary_rows(logits)
        self._launch(sampling.logprobs, len(rows), *arguments)
        return [
            Logprobs(logprobs[0], list(zip(best[1:], logprobs[1:], strict=True)))
            for best, logprobs in zip(ids.tolist(), values.tolist(), strict=True)
        ]

    def _vocabulary_rows(self, logits: Tensor) -> np.ndarray:
        return self._workspace.array("vocabulary", self._pool.threads, 2, logits.shape[1])

    def _grouped_matmul(
        self, x: Rows, groups: np.ndarray, weight: Packed, out: Rows, add: bool
    ) -> None:
        weight = self._draft.copy_of(weight) if self._draft.active else weight
        for weights, bias, columns in weight.parts:
            tasks, target = (
                len(groups) * bias.shape[1],
                out[:, columns] if weight.parts[1:] else out,
            )
            if isinstance(weights, QuantizedPanels):
                operands = weights.layout, self._quantized_rows(x, groups, weights), groups
                self._launch(quantized.linear, tasks, *operands, weights.panels, bias, target, add)
            elif isinstance(weights, Int16Panels):
                rounded = (WINOGRAD,), self._int16_rows(x, weights), groups, weights.panels
                self._launch(quantized.int16_linear, tasks, *rounded, bias, target, add)
            else:
                rows = self._narrow(x, weights.shape[2]) if weights.dtype == PAIRS else x
                self._launch(matmul.linear, tasks, rows, groups, weights, bias, target, add)

    def _quantized_rows(self, x: Rows, groups: np.ndarray, weights: QuantizedPanels) -> np.ndarray:
        layout, rows = weights.layout, x.shape[0]
        if weights.order is not None:
            source, x = x, self._workspace.array("reordered", *x.shape)
            self._launch(quantized.reorder, rows, source, groups, weights.order, x)
        words = weights.panels.shape[2] * weights.chunks * layout.row_words()
        if layout.code == "fp8":
            return self._narrow(x, words, np.int32 if HAS_BF16 else np.float32)
        out = self._operands(rows, words, np.int32)
        size = layout.group, layout.code_words
        self._launch(quantized.to_int8, rows, size, x, weights.kernel_zero, out)
        return out

    def _int16_rows(self, x: Rows, weights: Int16Panels) -> np.ndarray:
        blocks, words = weights.panels.shape[2:4]
        out = self._operands(x.shape[0], blocks * words, np.int32)
        self._launch(quantized.to_int16, len(out), x, blocks, words, out)
        return out

    def _narrow(self, x: Rows, words: int, dtype: type = np.int32) -> np.ndarray:
        out = self._operands(x.shape[0], words, dtype)
        self._launch(matmul.narrow, len(out), x, out)
        return out

    def _operands(self, rows: int, words: int, dtype: type) -> np.ndarray:
        """Room for a matmul's rows, and a margin that spreads them over the cache's sets."""
        name = f"operands of {dtype.__name__}"
        return self._workspace.array(name, rows, words, dtype=dtype, gap=LANES)

    def _launch(self, kernel: Callable[..., None], tasks: int, *arguments: Argument) -> None:
        program = self._recording or Program(self._workspace.encoded)
        with torch._C.DisableTorchFunction():  # a mode would see each shape and stride being read
            program.add(kernel, tasks, *arguments)
            if not self._recording:
                self._pool.run(program)
            if trace := self._tracer.recording:
                trace.add_kernel(kernel, tasks, *arguments)

    def _forget_recordings(self) -> None:
        self._programs.clear()
        self._tracer.traces.clear()


_thread_pool = cache(ThreadPool)


@lru_cache(1024)
def _row_groups(rows: int, most: int) -> np.ndarray:
    """`linear`'s groups for a dense matmul: of about equal size, and all of expert 0."""
    count = math.ceil(rows / most)
    groups = [(0, rows * i // count, rows * (i + 1) // count) for i in range(count)]
    return np.array(groups, np.int32).reshape(-1, 3)
