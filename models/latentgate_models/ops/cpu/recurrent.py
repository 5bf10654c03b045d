"""The recurrent operations, as calls of their kernels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from latentgate_models.ops import Span
from latentgate_models.ops.cpu.kernels import recurrent
from latentgate_models.ops.cpu.kernels.recurrent import CHANNELS, RUN, STRIP
from latentgate_models.ops.cpu.runtime.memory import Arena, Workspace
from latentgate_models.ops.cpu.runtime.thread_pool import ThreadPool
from latentgate_models.ops.recurrent import (
    GatedNorm,
    StatePlan,
    TimeSteps,
    plan_states,
    scan_state_shape,
)

NO_SKIP = torch.empty(0)


class CpuRecurrentOps:
    """A part of `CpuOps`."""

    _pool: ThreadPool
    _workspace: Workspace
    _launch: Callable[..., None]

    def recurrent_states(self, layers: int, slots: int, shape: tuple[int, ...]) -> Tensor:
        # Taking the memory now keeps page faults out of the first prompts.
        return Arena().zeros((layers, slots, *shape), torch.float32).zero_()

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
        assert states.shape[1:] == (len(weight) - 1, x.shape[1]), "kernels check no bounds"
        tasks = len(plan.spans) * math.ceil(x.shape[1] / CHANNELS)
        self._launch(recurrent.causal_conv, tasks, x, weight, bias, silu, states, *plan, out)

    def scan_gates(
        self, dt: Tensor, steps: TimeSteps, beta: Tensor | None, log_decay: Tensor, gain: Tensor
    ) -> None:
        arguments = dt, *steps, dt[:0] if beta is None else beta, log_decay, gain
        self._launch(recurrent.scan_gates, len(dt), *arguments)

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
        (_, heads, value_dim), key_dim = v.shape, k.shape[2]
        shape = scan_state_shape(heads, key_dim, value_dim)
        assert states.shape[1:] == shape, "kernels check no bounds"
        scratch = self._workspace.array("scan", self._pool.threads, RUN, 4, key_dim)
        skip = NO_SKIP if skip is None else skip
        strips = states.view(len(states), heads, -1, key_dim, STRIP)  # each is contiguous
        arguments = q, k, v, log_decay, gain, delta, skip, strips, *plan, out, scratch
        self._launch(recurrent.scan, len(plan.spans) * heads, *arguments)

    def gated_norm(self, x: Tensor, gate: Tensor, config: GatedNorm, out: Tensor) -> None:
        self._launch(recurrent.gated_norm, len(x), x, gate, *config, out)

    def _state_plan(self, spans: Sequence[Span]) -> StatePlan | None:
        numbers, saves = plan_states(span.state for span in spans)
        if not numbers:
            return None
        # Their count is no part of the shape, so kernels get all the buffer.
        self._workspace.hold("state_saves", saves)
        return StatePlan(
            torch.from_numpy(self._workspace.hold("state_spans", numbers).reshape(-1, 4)),
            torch.from_numpy(self._workspace.whole("state_saves", 0).reshape(-1, 2)),
        )
