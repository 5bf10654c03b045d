"""transformers' recurrent layers, over the packed batch and the state slots.

Their families all call the same few functions for whatever mixes tokens. A layer keeps its own
`forward`, in which the names of those functions are bound to ours.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from latentgate_models.ops import Ops, StatePlan
from latentgate_models.ops.recurrent import GatedNorm, TimeSteps, scan_state_shape
from latentgate_models.text.core.cache_spec import StateSpec
from latentgate_models.text.models.layers.step import Step

FUNCTIONS = {  # transformers' names, and the methods of `_Mixer` that take their place
    "causal_conv1d_forward": "causal_conv",
    "mamba2_scan_forward": "mamba2_scan",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
}
# A layer that has these calls the delta rule in one way, so its gates can be one kernel.
DELTA_NET = "in_proj_qkv in_proj_z in_proj_a in_proj_b conv1d A_log dt_bias norm out_proj".split()
SILU = "silu", "swish"


def replace_recurrent_layers(network: nn.Module, step: Step) -> list[nn.Module]:
    """Changes them in place, and returns them. They use no cache or mask that they are given."""
    layers: list[Any] = [module for module in network.modules() if _is_supported(module)]
    for layer in layers:
        layer.forward = _Mixer(layer, step).forward
        for child in layer.children():
            if _is_gated_norm(child):
                child.forward = partial(_gated_norm, step.ops, child)
    return layers


def _own_forward(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _activation(module: nn.Module) -> str | None:
    return getattr(module, "activation", None)


def _is_supported(module: nn.Module) -> bool:
    """Whether it calls our functions, and none of their like, such as `mamba_scan_forward`."""
    forward = _own_forward(module)
    names = set(forward.__code__.co_names) if inspect.isfunction(forward) else set()
    return (
        bool(names & FUNCTIONS.keys())
        and not any(name.endswith("_forward") for name in names - FUNCTIONS.keys())
        and _activation(module) in (*SILU, None)
    )


def _is_gated_norm(module: nn.Module) -> bool:
    return hasattr(module, "variance_epsilon") and (
        hasattr(module, "group_size") or _activation(module) in (*SILU, "sigmoid")
    )


class _Mixer:
    """One layer's functions. Tensors come and go in transformers' shapes, with a batch of one."""

    def __init__(self, layer: Any, step: Step) -> None:
        self._layer, self._step, self._ops = layer, step, step.ops
        self._convs = {
            conv: self._conv_weights(conv) for conv in layer.children() if type(conv) is nn.Conv1d
        }
        if hasattr(layer, "A_log") and hasattr(layer, "dt_bias"):
            rate, bias = -self._floats(layer.A_log).exp(), self._floats(layer.dt_bias)
            limits = getattr(layer, "time_step_limit", None) or ()
            self._steps = TimeSteps(rate, bias, *map(float, limits))
        self._skip = self._floats(layer.D) if hasattr(layer, "D") else None
        own = _own_forward(layer)
        scope = own.__globals__ | {name: getattr(self, ours) for name, ours in FUNCTIONS.items()}
        rebound = FunctionType(own.__code__, scope, None, own.__defaults__, own.__closure__)
        self._forward: Callable[[Tensor], Tensor] = partial(rebound, layer)
        if all(hasattr(layer, name) for name in DELTA_NET):
            self._forward = self._delta_net

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._forward(hidden_states)

    def causal_conv(
        self, conv: nn.Conv1d, x: Tensor, *_: Any, activation: str | None = None, **__: Any
    ) -> Tensor:
        """[1, channels, rows]"""
        rows, (weight, bias) = _rows(x.mT), self._convs[conv]
        out = rows.new_empty(rows.shape)
        states, plan = self._states(conv, (len(weight) - 1, rows.shape[1]))
        self._ops.causal_conv(rows, weight, bias, activation in SILU, states, plan, out)
        return out.T[None]

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """[1, rows, heads, ...], with a decay `g` for each head or for each of its keys."""
        log_decay = _rows(g.float() if g.ndim == 4 else g.float()[..., None])
        out = self._scan(_rows(q), _rows(k), _rows(v), log_decay, _rows(beta.float()), delta=True)
        return out[None], None

    def mamba2_scan(
        self, layer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """[1, rows, width]"""
        q, k = (_rows(each).unflatten(1, (layer.n_groups, -1)) for each in (c, b))
        v = _rows(x).unflatten(1, (layer.num_heads, -1))
        out = self._scan(q, k, v, *self._gates(_rows(dt), None), delta=False)
        return out.view(x.shape)

    def _delta_net(self, x: Tensor) -> Tensor:
        layer = self._layer
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b
        qkv, z, dt, beta = (projection(x) for projection in projections)
        mixed = self.causal_conv(layer.conv1d, qkv.mT, activation=layer.activation)[0].T
        q, k, v = mixed.split_with_sizes([layer.key_dim, layer.key_dim, layer.value_dim], 1)
        q, k = (each.unflatten(1, (layer.num_k_heads, -1)) for each in (q, k))
        v = v.unflatten(1, (layer.num_v_heads, -1))
        out = self._scan(q, k, v, *self._gates(dt[0], beta[0]), delta=True)
        return layer.out_proj(layer.norm(out, z.view(out.shape)).view(z.shape))

    def _gates(self, dt: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        log_decay, gain = (dt.new_empty(dt.shape, dtype=torch.float32) for _ in range(2))
        self._ops.scan_gates(dt, self._steps, beta, log_decay, gain)
        return log_decay[..., None], gain

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, gain: Tensor, delta: bool
    ) -> Tensor:
        out, shape = v.new_empty(v.shape), scan_state_shape(v.shape[1], k.shape[2], v.shape[2])
        states, plan = self._states(self._layer, shape)
        self._ops.scan(q, k, v, log_decay, gain, delta, self._skip, states, plan, out)
        return out

    def _states(self, owner: nn.Module, shape: tuple[int, ...]) -> tuple[Tensor, StatePlan]:
        plan = self._step.batch.states
        assert plan, "the spans have no state slots"
        return self._step.cache((owner, "state"), StateSpec(shape)), plan

    def _conv_weights(self, conv: nn.Conv1d) -> tuple[Tensor, Tensor]:
        bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
        return self._floats(conv.weight[:, 0].T), self._floats(bias)

    def _floats(self, x: Tensor) -> Tensor:
        return x.detach().to(self._ops.device, torch.float32).contiguous()


def _rows(x: Tensor) -> Tensor:
    """The batch's one entry, with a contiguous last axis."""
    return x[0] if x.stride(-1) == 1 else x[0].contiguous()


def _gated_norm(ops: Ops, norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Mamba-2's gates first, and has a weight for each group. The delta rule's has one for all."""
    if gate_first := hasattr(norm, "group_size"):
        weight = norm.weight.view(-1, norm.group_size)
    else:
        weight = norm.weight.expand(x.shape[-2] if x.ndim > 2 else 1, -1)
    config = GatedNorm(weight, norm.variance_epsilon, _activation(norm) != "sigmoid", gate_first)
    heads, gates = (each.reshape(-1, *weight.shape) for each in (x, gate))
    out = heads.new_empty(heads.shape)
    ops.gated_norm(heads, gates, config, out)
    return out.view(x.shape)
