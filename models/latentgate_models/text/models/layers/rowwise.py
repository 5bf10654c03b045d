"""RMS norms and SwiGLU MLPs on our kernels.

Families write them in many ways, so a module is recognized by what it computes.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from latentgate_models.ops import Ops
from latentgate_models.text.models.layers.linear import Linear, as_rows

PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class RmsNorm(nn.Module):
    def __init__(self, ops: Ops, original: Any, scale: Tensor, eps: float) -> None:
        super().__init__()
        self._ops, self._scale, self._eps = ops, scale.to(ops.device), eps
        self.weight, self.variance_epsilon = original.weight, eps  # other layers read these

    def forward(self, x: Tensor) -> Tensor:
        rows = as_rows(x, self._ops)
        self._ops.norm(rows, self._scale, self._eps, out := torch.empty_like(rows))
        return out.view(x.shape)


class SwigluMlp(nn.Module):
    def __init__(self, ops: Ops, original: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self._ops, self._projections = ops, [getattr(original, name) for name in names]
        for name, projection in zip(names, self._projections, strict=True):
            self.add_module(name, projection)

    def forward(self, x: Tensor) -> Tensor:
        (gate, up, down), rows = self._projections, as_rows(x, self._ops)
        count, inner = rows.shape[0], gate.out_features
        gate_up, gated = rows.new_empty(count, 2 * inner), rows.new_empty(count, inner)
        gate.into(rows, gate_up[:, :inner])
        up.into(rows, gate_up[:, inner:])
        self._ops.swiglu(gate_up, gated)
        down.into(gated, out := rows.new_empty(count, down.out_features))
        return out.view(*x.shape[:-1], down.out_features)


def as_rms_norm(module: Any, ops: Ops) -> RmsNorm | None:
    weight = module._parameters.get("weight")  # Falcon Mamba's is a buffer that it never reads
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (isinstance(weight, Tensor) and weight.ndim == 1 and eps and _is_unary(module)):
        return None
    # Rows of two sizes, the second so small that `eps` counts.
    x = (_waves(2, len(weight)) * torch.tensor([[[1], [eps**0.5]]])).to(weight.device)
    for scale in weight.float(), 1 + weight.float():
        if _computes(module, x, functional.rms_norm(x, weight.shape, scale, eps)):
            return RmsNorm(ops, module, scale, float(eps))
    return None


def as_swiglu_mlp(module: Any, ops: Ops) -> SwigluMlp | None:
    linears = {name for name, child in module.named_children() if isinstance(child, Linear)}
    names = next((names for names in PROJECTIONS if set(names) == linears), None)
    if not names or list(module.parameters()) or not _is_unary(module):
        return None
    # The module's own code around stand-ins, with values large enough to meet any clamp.
    outline, x = copy.copy(module), 100 * _waves(2, 64) ** 3
    stand_ins = nn.Identity(), nn.LeakyReLU(-2.0), nn.LeakyReLU(0.5)
    outline._modules = module._modules | dict(zip(names, stand_ins, strict=True))
    expected = functional.leaky_relu(functional.silu(x) * functional.leaky_relu(x, -2.0), 0.5)
    return SwigluMlp(ops, module, names) if _computes(outline, x, expected) else None


def _is_unary(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _waves(rows: int, width: int) -> Tensor:
    """[1, rows, width] of unlike numbers, whose mean is not zero."""
    return torch.arange(rows * width).view(1, rows, width).sin() + 0.3


def _computes(module: nn.Module, x: Tensor, expected: Tensor) -> bool:
    try:
        result = module(x)
        return result.shape == x.shape and torch.allclose(result.float(), expected, 1e-4, 1e-6)
    except (AttributeError, RuntimeError, ValueError):  # it takes or gives something else
        return False
