"""The operations in plain torch: the definition that other back ends are tested against, and the
back end of any device that has none of its own."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentgate_models.ops import Attention, Batch, ExpertMlps, Experts, Logprobs, SamplingRow, Span
from latentgate_models.ops.formats import Matrix, dequantize
from latentgate_models.ops.recurrent import StatePlan, plan_states
from latentgate_models.ops.reference_recurrent import ReferenceRecurrentOps

Weight = tuple[Tensor, Tensor | None]


class ReferenceOps(ReferenceRecurrentOps):
    block_size = 16

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = torch.device(device), dtype

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Weight:
        weight = dequantize(weight).to(self.device, self.dtype)
        return weight, None if bias is None else bias.to(weight)

    def cache_bytes(self) -> int:
        return 1 << 30

    def kv_cache(self, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
        shape = layers, count, self.block_size, 2, kv_heads, head_dim
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def batch(self, spans: Sequence[Span]) -> Batch:
        """The plan has, for each span, its rows and the slot of every token up to its last."""
        positions: list[int] = []
        outputs: list[int] = []
        plan = []
        for span in spans:
            first, end = len(positions), span.start + len(span.tokens)
            positions += range(span.start, end)
            outputs += range(len(positions) - span.outputs, len(positions))
            slots = torch.tensor(span.block_table)[:, None] * self.block_size + torch.arange(
                self.block_size
            )
            plan.append((slice(first, len(positions)), slots.flatten()[:end].to(self.device)))
        windowed = [span.windowed() for span in spans if span.window_table]
        numbers, saves = map(torch.tensor, plan_states(span.state for span in spans))
        return Batch(
            len(positions),
            self._indices(positions),
            self._indices(outputs),
            plan,
            shape=None,
            window_plan=self.batch(windowed).plan if windowed else None,
            states=StatePlan(numbers.view(-1, 4), saves.view(-1, 2)) if len(saves) else None,
        )

    def replay(self, key: Hashable, forward: Callable[[], None]) -> None:
        forward()

    def trace(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        return forward()

    def embed(self, tokens: list[int], table: Weight) -> Tensor:
        return table[0][tokens]

    def norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        out.copy_(functional.rms_norm(x.float(), weight.shape, weight.float(), eps))

    def linear(self, x: Tensor, weight: Weight, out: Tensor, add: bool = False) -> None:
        (out.add_ if add else out.copy_)(functional.linear(x, *weight))

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        out.copy_(_swiglu(gate_up))

    def take(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x[rows])

    def rotary(self, x: Tensor, rope_table: Tensor, batch: Batch) -> None:
        cos, sin = rope_table[batch.positions, None].unbind(2)  # [rows, 1, half]
        first, second = x.chunk(2, -1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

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
        cache = kv_cache.flatten(0, 1)  # [slots, (k, v), kv_heads, head_dim]
        for rows, slots in batch.plan_for(config.window):
            cache[slots[batch.positions[rows]]] = torch.stack([k[rows], v[rows]], 1)
        for rows, slots in batch.plan_for(config.window):
            keys, values = cache[slots].repeat_interleave(q.shape[1] // k.shape[1], 2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", q[rows], keys).float() * config.scale
            if config.soft_cap:
                scores = torch.tanh(scores / config.soft_cap) * config.soft_cap
            age = batch.positions[rows, None] - torch.arange(len(slots), device=self.device)
            window = config.window or len(slots)
            visible = batch.positions[rows, None] % window + 1 if config.chunked else window
            last = batch.positions if config.horizons is None else config.horizons
            scores.masked_fill_(
                (age < (batch.positions - last)[rows, None]) | (age >= visible), -torch.inf
            )
            total = scores.logsumexp(-1, keepdim=True)
            if config.sinks is not None:
                total = total.logaddexp(config.sinks[:, None, None])
            out[rows] = torch.einsum("hqk,khd->qhd", (scores - total).exp().to(values), values)

    def experts(self, x: Tensor, experts: Experts, out: Tensor) -> None:
        self.linear(x, experts.router, scores := x.new_empty(len(x), experts.count))
        topk_weights, chosen = scores.float().softmax(-1).topk(experts.chosen)
        if experts.normalize:
            topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
        mlps = ExpertMlps(experts.gate_up, experts.down, experts.count, experts.gate_up[0].shape[1])
        self.routed_experts(x, chosen, topk_weights, mlps, out)

    def routed_experts(
        self, x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor
    ) -> None:
        for expert in chosen.unique().tolist():
            rows, rank = torch.where(chosen == expert)
            inner = (mlps.activation or _swiglu)(_expert_linear(x[rows], mlps.up, expert))
            result = _expert_linear(inner, mlps.down, expert) * topk_weights[rows, rank, None]
            out.index_add_(0, rows, result.to(out))

    def sample(self, logits: Tensor, rows: Sequence[SamplingRow]) -> list[int]:
        return [
            _sample(logits[params.row].to("cpu", torch.float32, copy=True), params)
            for params in rows
        ]

    def logprobs(
        self, logits: Tensor, rows: list[int], tokens: list[int], top: int
    ) -> list[Logprobs]:
        logprobs = logits[rows].float().log_softmax(-1)
        values, indices = (part.tolist() for part in logprobs.topk(top))
        own = logprobs[range(len(rows)), tokens].tolist()
        return [
            Logprobs(logprob, list(zip(best, their, strict=True)))
            for logprob, best, their in zip(own, indices, values, strict=True)
        ]

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def apply_penalties(logits: Tensor, tokens: Tensor, penalty: Tensor, bias: Tensor) -> None:
    """Apply `LogitPenalties` in place."""
    old = logits[tokens]
    logits[tokens] = torch.where(old > 0, old / penalty, old * penalty) + bias


def _expert_linear(x: Tensor, weight: Weight, expert: int) -> Tensor:
    matrices, biases = weight
    return functional.linear(x, matrices[expert], None if biases is None else biases[expert])


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def _sample(logits: Tensor, params: SamplingRow) -> int:
    if params.penalties:
        apply_penalties(logits, *map(torch.from_numpy, params.penalties))
    if params.allowed is not None:
        bits = np.unpackbits(params.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(bits == 0)] = -torch.inf
    if not logits.max().isfinite():
        return -1
    if params.temperature == 0:
        return int(logits.argmax())
    mass = ((logits - logits.max()).double() / params.temperature).exp()  # the likeliest has 1
    if 0 < params.top_k < len(mass):
        mass[mass < mass.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        falling = mass.sort(descending=True).values
        running = falling.cumsum(0)
        mass[mass < falling[torch.searchsorted(running, params.top_p * running[-1])]] = 0
    mass[mass < params.min_p] = 0
    running = mass.cumsum(0)
    return int(torch.searchsorted(running, params.uniform * running[-1], right=True))
