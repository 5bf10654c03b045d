"""The recurrent operations in plain torch, a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from latentgate_models.ops.recurrent import L2_EPS, STATE_TILE, GatedNorm, StatePlan, TimeSteps


class ReferenceRecurrentOps:
    device: torch.device

    def recurrent_states(self, layers: int, slots: int, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(layers, slots, *shape, dtype=torch.float32, device=self.device)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        silu: bool,
        states: Tensor,
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        for rows, before, after in _segments(states, plan):
            inputs = torch.cat([before, x[rows].float()])
            result = (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1) + bias
            out[rows] = functional.silu(result) if silu else result
            after.copy_(inputs[len(result) :])

    def scan_gates(
        self, dt: Tensor, steps: TimeSteps, beta: Tensor | None, log_decay: Tensor, gain: Tensor
    ) -> None:
        step = functional.softplus(dt.float() + steps.bias).clamp(steps.low, steps.high)
        log_decay.copy_(steps.rate * step)
        gain.copy_(step if beta is None else beta.float().sigmoid())

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        gain: Tensor,
        delta: bool,
        skip: Tensor | None,
        states: Tensor,
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        (_, heads, width), tiles = v.shape, states.shape[2]
        q, k = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
        if delta:
            q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
            q = q * q.shape[-1] ** -0.5
        v = functional.pad(v.float(), (0, tiles * STATE_TILE - width)).unflatten(-1, (tiles, -1))
        for rows, state, after in _segments(states, plan):  # [heads, tiles, key_dim, STATE_TILE]
            for row in range(rows.start, rows.stop):
                state, value = state * log_decay[row, :, None, :, None].exp(), v[row]
                if delta:
                    value = value - torch.einsum("htkv,hk->htv", state, k[row])
                state = state + torch.einsum("hk,htv->htkv", k[row] * gain[row, :, None], value)
                result = torch.einsum("htkv,hk->htv", state, q[row])
                if skip is not None:
                    result += skip[:, None, None] * v[row]
                out[row] = result.flatten(1)[:, :width]
            after.copy_(state)

    def gated_norm(self, x: Tensor, gate: Tensor, config: GatedNorm, out: Tensor) -> None:
        factor = functional.silu(gate.float()) if config.silu else gate.float().sigmoid()
        before, after = (factor, 1) if config.gate_first else (1, factor)
        normed = functional.rms_norm(x.float() * before, x.shape[-1:], eps=config.eps)
        out.copy_(normed * config.weight * after)


def _segments(states: Tensor, plan: StatePlan) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The rows up to each save, the state before them, and the place of the state after them."""
    for first, source, *saves in plan.spans.tolist():
        before = states[source] if source >= 0 else torch.zeros_like(states[0])
        for end, slot in plan.saves[slice(*saves)].tolist():
            yield slice(first, end), before, states[slot]
            first, before = end, states[slot]
