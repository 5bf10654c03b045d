"""The operations of recurrent layers: short convolutions, the gated delta rule and Mamba-2's scan.

A layer's states are float32, [slots, ...]. A span reads one slot and saves its state to others.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

STATE_TILE = 64  # a scan's state is stored in tiles of this many columns, which are independent
L2_EPS = 1e-6  # under the root, where the delta rule normalizes queries and keys


class StateSlots(NamedTuple):
    source: int  # the slot of the state before a span, or -1 for zeros
    # (tokens, slot) in order: the state after so many tokens goes there. The last is the span's
    # end, and only it may overwrite the source. No span reads what another of its batch saves.
    saves: tuple[tuple[int, int], ...]


class StatePlan(NamedTuple):
    spans: Tensor  # [spans, (first row, source, first save, end of its saves)]
    saves: Tensor  # [at least the saves, (end row, slot)]


class TimeSteps(NamedTuple):
    """A head's time step is softplus(its input + `bias`), held within the limits."""

    rate: Tensor  # [heads] float32, the log of the decay for a step of one
    bias: Tensor  # [heads] float32
    low: float = 0.0
    high: float = float("inf")


class GatedNorm(NamedTuple):
    weight: Tensor  # [heads, width]
    eps: float
    silu: bool  # or else the gate is a sigmoid
    gate_first: bool  # or else after the norm


def scan_state_shape(heads: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    return heads, -(-value_dim // STATE_TILE), key_dim, STATE_TILE


def plan_states(states: Iterable[StateSlots | None]) -> tuple[list[int], list[int]]:
    """The numbers of a `StatePlan`, from each span's slots."""
    spans, saves, first = list[int](), list[int](), 0
    for source, own in filter(None, states):
        spans += first, source, len(saves) // 2, len(saves) // 2 + len(own)
        for tokens, slot in own:
            saves += first + tokens, slot
        first += own[-1][0]
    return spans, saves


class RecurrentOps(Protocol):
    def recurrent_states(self, layers: int, slots: int, shape: tuple[int, ...]) -> Tensor:
        """[layers, slots, *shape]"""

    def causal_conv(
        self,
        x: Tensor,  # [rows, channels]
        weight: Tensor,  # [taps, channels] float32; the last tap is for the token itself
        bias: Tensor,  # [channels] float32
        silu: bool,
        states: Tensor,  # [slots, taps - 1, channels], the latest inputs
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        """A depthwise convolution over each sequence's tokens, and then perhaps SiLU."""

    def scan_gates(
        self, dt: Tensor, steps: TimeSteps, beta: Tensor | None, log_decay: Tensor, gain: Tensor
    ) -> None:
        """log_decay = rate * step. gain = sigmoid(beta), or else the step. All [rows, heads]."""

    def scan(
        self,
        q: Tensor,  # [rows, groups, key_dim]; consecutive heads share a group
        k: Tensor,
        v: Tensor,  # [rows, heads, value_dim]
        log_decay: Tensor,  # [rows, heads, 1 or key_dim] float32
        gain: Tensor,  # [rows, heads] float32
        delta: bool,
        skip: Tensor | None,  # [heads] float32
        states: Tensor,  # [slots, *scan_state_shape]
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        """For each token, a head's state S decays, S += gain k vᵀ, and out = Sᵀq + skip v.

        That is Mamba-2's scan. With `delta` it is the gated delta rule: S += gain k (v - Sᵀk)ᵀ,
        where k is scaled to length 1, and q to 1 / √key_dim.
        """

    def gated_norm(self, x: Tensor, gate: Tensor, config: GatedNorm, out: Tensor) -> None:
        """The RMS norm of each of [rows, heads, width], times the gate's activation."""
