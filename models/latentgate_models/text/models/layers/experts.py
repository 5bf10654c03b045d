"""A family's stacked experts on our grouped matmuls. Its own router still chooses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from latentgate_models.loader.lazy import stored
from latentgate_models.ops import ExpertMlps, Ops
from latentgate_models.text.models.layers.linear import as_rows


class RoutedExperts(nn.Module):
    """Takes over the weights of `original`, and keeps it for its activation."""

    def __init__(self, ops: Ops, original: Any, transposed: bool) -> None:
        super().__init__()
        self._ops, self.original = ops, original
        gated = getattr(original, "has_gate", True)

        def take(name: str) -> tuple[Any, torch.Size]:
            weight, bias = (original._parameters.pop(key, None) for key in (name, f"{name}_bias"))
            weight = weight.mT if transposed else weight  # [experts, columns, depth]
            return ops.pack(stored(weight), bias), weight.shape

        (up, shape), (down, _) = take("gate_up_proj" if gated else "up_proj"), take("down_proj")
        activation = _gate(original) if gated else original.act_fn
        self._mlps = ExpertMlps(up, down, shape[0], shape[1], activation)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, each = as_rows(hidden_states, self._ops), top_k_index.shape[-1]
        chosen, weights = top_k_index.reshape(-1, each), top_k_weights.reshape(-1, each)
        if getattr(self.original, "has_post_expert_norm", False):
            results = self.unweighted(x.repeat_interleave(each, 0), chosen.flatten())
            results = self.original._apply_post_expert_norm(results, chosen.flatten())
            out = (results.unflatten(0, chosen.shape) * weights[..., None]).sum(1)
        else:
            out = self._mix(x, chosen, weights)
        return out.view(hidden_states.shape).to(hidden_states.dtype)

    def unweighted(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each of [rows, width] through one expert."""
        return self._mix(x, experts[:, None], x.new_ones(x.shape[0], 1))

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out, chosen = torch.zeros_like(x), chosen.to(torch.int32, copy=True).contiguous()
        self._ops.routed_experts(x, chosen, weights.float().contiguous(), self._mlps, out)
        return out


class InputWeightedMoe(nn.Module):
    """Llama 4's block, which weights an expert's input. Its own runs every expert on every row."""

    def __init__(self, ops: Ops, original: Any) -> None:
        super().__init__()
        self.router, self.shared_expert = original.router, original.shared_expert
        self.experts, self._chosen = RoutedExperts(ops, original.experts, True), original.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        chosen = logits.topk(self._chosen).indices  # [rows, chosen]
        weighted = x[:, None] * scores.gather(1, chosen)[..., None]
        routed = self.experts(weighted, chosen[..., None], torch.ones_like(weighted[..., :1]))
        return self.shared_expert(x) + routed.sum(1), logits


def as_experts(module: Any, ops: Ops) -> nn.Module | None:
    if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # the experts interface
        return RoutedExperts(ops, module, module.is_transposed)
    return InputWeightedMoe(ops, module) if type(module).__name__ == "Llama4TextMoe" else None


def _gate(experts: Any) -> Callable[[Tensor], Tensor] | None:
    """None is SwiGLU, which has a kernel."""
    gate = getattr(type(experts), "_apply_gate", _default_apply_gate)
    if gate is _default_apply_gate and isinstance(experts.act_fn, SiLUActivation | nn.SiLU):
        return None
    return lambda gate_up: gate(experts, gate_up)
