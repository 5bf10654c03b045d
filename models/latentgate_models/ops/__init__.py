"""The few operations that decoders are written over. A back end supplies them.

An operation writes into a tensor that its caller owns. Addresses thus stay the same from step to
step, which lets a back end record a forward pass once and replay it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from latentgate_models.ops.formats import Matrix
from latentgate_models.ops.recurrent import RecurrentOps, StatePlan, StateSlots

# In the back end's own layout.
Weight = Any
Plan = Any


class Span(NamedTuple):
    """Consecutive tokens of one sequence. A batch holds one row for each token of each span."""

    tokens: list[int]
    start: int  # the first token's position
    block_table: list[int]  # the sequence's blocks of the KV cache
    outputs: int  # how many of the last tokens need logits
    adapter: str | None = None
    # These two are given for all spans of a batch, or for none.
    window_table: Sequence[int] = ()  # takes `block_table`'s place in layers with a window
    state: StateSlots | None = None
    long_rope: bool = False  # its sequence is so long that LongRoPE takes its long frequencies
    invariant: bool = False  # see `AsyncOps.invariant_kernels`
    images: Any = None  # its prompt's `PromptImages`; only the network reads them

    def windowed(self) -> "Span":
        return self._replace(block_table=list(self.window_table), window_table=(), state=None)


@dataclass(frozen=True)
class Batch:
    rows: int
    positions: Tensor  # [rows]
    outputs: Tensor  # [outputs], the rows that need logits
    plan: Plan  # where each row's keys and values are
    shape: Hashable  # batches of one shape run the same operations on the same tensors
    # What to replay instead: the same with idle rows and outputs after the real ones, so that
    # shapes are few. It never has more than the next power of two.
    padded: "Batch | None" = None
    window_plan: Plan = None  # from the spans' window tables
    states: StatePlan | None = None

    def plan_for(self, window: int | None) -> Plan:
        return self.window_plan if window and self.window_plan else self.plan


@dataclass(frozen=True)
class Attention:
    """What tells one layer's causal attention from another's."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads], a further score that has no value
    chunked: bool = False  # a token sees back only to the last multiple of `window`
    # [rows] int32, the last position that each sees, where that is not its own. It lies within the
    # row's span, and never falls from one row of a span to the next.
    horizons: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    router: Weight
    gate_up: Weight
    down: Weight
    count: int
    chosen: int  # experts for each token
    normalize: bool  # the chosen experts' weights add up to one


class ExpertMlps(NamedTuple):
    """Experts that some other router chooses."""

    up: Weight
    down: Weight
    total: int  # of experts
    columns: int  # of `up`
    activation: Callable[[Tensor], Tensor] | None = None  # of rows of `up`'s result; else SwiGLU


class LogitPenalties(NamedTuple):
    """Each listed token's logit is pulled down by the factor `penalty`, then gains `bias`."""

    tokens: np.ndarray  # [tokens] int32, no token twice
    penalty: np.ndarray  # [tokens] float32
    bias: np.ndarray  # [tokens] float32


class SamplingRow(NamedTuple):
    """How to choose a token from one row of logits: penalties, mask, temperature, then filters.

    The token is the inverse CDF at `uniform`, over what the filters keep, in vocabulary order.
    """

    row: int
    uniform: float
    temperature: float  # 0 takes the largest logit
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: LogitPenalties | None = None
    allowed: np.ndarray | None = None  # [ceil(vocabulary / 32)] int32, a bit for each token


class Logprobs(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class Ops(RecurrentOps, Protocol):
    block_size: int
    dtype: torch.dtype  # of activations and the KV cache
    device: torch.device

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Weight:
        """Take over [columns, depth], or [experts, columns, depth], for `linear` and `embed`.

        An `exact` weight is not rounded, and neither are the rows that it multiplies.
        """

    def cache_bytes(self) -> int:
        """What the KV cache takes unless the operator says otherwise."""

    def kv_cache(self, layers: int, count: int, kv_heads: int, head_dim: int) -> Tensor:
        """An empty KV cache: [layers, count, ...]."""

    def batch(self, spans: Sequence[Span]) -> Batch:
        """Valid until the next call."""

    def replay(self, key: Hashable, forward: Callable[[], None]) -> None:
        """Run `forward`, which calls only the recurrent operations and `norm` to `experts`.

        A back end may instead repeat what it did for the same `key` before.
        """

    def trace(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """As `replay`, for a `forward` that also allocates tensors and calls torch's operations.

        The result is valid until the next call.
        """

    def embed(self, tokens: list[int], table: Weight) -> Tensor:
        """[tokens, depth]"""

    def norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """RMS norm over the last axis of [rows, width] or [rows, heads, width]."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor, add: bool = False) -> None:
        """out = x Wᵀ + bias, or with `add`, out += x Wᵀ + bias."""

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        """out = silu(first half) * second half"""

    def take(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """out = x[rows]"""

    def rotary(self, x: Tensor, rope_table: Tensor, batch: Batch) -> None:
        """Rotate the halves of [rows, heads, head_dim] in place by [position, (cos, sin), half]."""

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
        """Store each row's k and v in one layer's cache, then attend: [rows, heads, head_dim].

        So a span may read blocks that another span of the same batch fills.
        """

    def experts(self, x: Tensor, experts: Experts, out: Tensor) -> None:
        """out += the weighted sum of each row's chosen SwiGLU experts."""

    def routed_experts(
        self, x: Tensor, chosen: Tensor, topk_weights: Tensor, mlps: ExpertMlps, out: Tensor
    ) -> None:
        """As `experts`, with both [rows, experts for each] given. It may overwrite `chosen`."""

    def sample(self, logits: Tensor, rows: Sequence[SamplingRow]) -> list[int]:
        """A token for each row, or -1 where its logits hold NaN or allow nothing."""

    def logprobs(
        self, logits: Tensor, rows: list[int], tokens: list[int], top: int
    ) -> list[Logprobs]:
        """The log-probabilities that the logits give before penalties and masks."""


@runtime_checkable
class DraftOps(Protocol):
    """A back end that can also compute with a 4-bit copy of the weights that it has packed."""

    def can_draft(self) -> bool:
        """Whether the copy would be much smaller, and memory allows it."""

    def drafting(self) -> AbstractContextManager[None]:
        """Operations within use the copy, which the first of them make."""

    def drop_draft(self) -> None:
        """Frees the copy."""


@runtime_checkable
class AsyncOps(Ops, Protocol):
    """A back end whose operations run in order on a device, while the caller goes on."""

    # Its usual kernels round by the batch, but it has others that do not. Those run from the
    # `batch` with an `invariant` span up to the next one.
    invariant_kernels: bool

    def capture_batches(self, rows: int, context: int) -> Iterator[list[Span]]:
        """Batches to run at the start, so that no later one has to be compiled or captured."""

    def sample_async(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Callable[[], list[int]]:
        """Queue `sample`. Until the next call, `embed` takes `~i` for the token of row i."""

    def token_ids(self, tokens: list[int]) -> Tensor:
        """On the device, with each `~i` filled in. `embed` takes this too."""
