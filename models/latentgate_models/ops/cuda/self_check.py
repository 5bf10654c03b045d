"""The start-up check. Most cards have never run these kernels, so each worker compares them with
the reference operations on its own: every operation first, then each shape of quantized weight.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from latentgate_models.contract import LoadError, first_line
from latentgate_models.ops import Attention, ExpertMlps, Ops, SamplingRow, Span, StateSlots, Weight
from latentgate_models.ops.cuda.backend import CudaOps
from latentgate_models.ops.cuda.matmul.linear import linear
from latentgate_models.ops.cuda.matmul.moe import group_pairs, grouped_matmul
from latentgate_models.ops.cuda.matmul.packing import PackedMatrix, Part
from latentgate_models.ops.formats import Quantized, dequantize
from latentgate_models.ops.recurrent import GatedNorm, TimeSteps, scan_state_shape
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.ops.rounding import round_weight

logger = logging.getLogger(__name__)

TOLERANCE = 0.2  # of a row's length: FP8 rounds by about 0.04, and a wrong kernel is off by about 1
ROWS = 1, 3, 40, 300  # one count for each kernel and tile of the matmul
COLUMNS = 64  # of a weight that are compared


class CheckedCudaOps(CudaOps):
    """Raises `LoadError` where a kernel does not run, or gives other values than the reference."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._checked: set[Any] = set()
        self._modes = [False, True] if self.invariant_kernels else [False]
        for invariant in self._modes:
            for name, case in CASES.items():
                expected = case(_Inputs(ReferenceOps(), invariant))
                with self._checking(name, invariant):
                    _compare(case(_Inputs(self, invariant)), expected)
        if self.invariant_kernels:
            self._check_invariance()
        self.batch([_Inputs(self, False).span(1)])

    def _check_invariance(self) -> None:
        """Other bits are still right, so the worker serves."""
        inputs = _Inputs(self, invariant=True)
        for name, together, alone in [
            ("matmul", _linear(inputs, 300)[:1], _linear(inputs, 1)),
            ("attention", _attention(inputs, cut=280), _attention(inputs)),
        ]:
            if not torch.equal(together, alone):
                message = "%s rounds by the batch on %s, so a seed may not repeat its tokens"
                logger.warning(message, name, self._name)

    def _pack_part(self, weight: Tensor | Quantized, exact: bool) -> Part:
        part = super()._pack_part(weight, exact)
        key = part.layout, part.fp8_rows, *(each is None for each in (*part.tensors, part.order))
        if part.layout.bits and key not in self._checked:
            self._checked.add(key)
            last = weight[len(part.tensors.codes) - 1] if len(weight.shape) == 3 else weight
            plain = dequantize(round_weight(last[-COLUMNS:], self._precision)).float().cpu()
            name = f"the matmul of {part.layout.bits}-bit {list(weight.shape)}"
            for invariant, rows in product(self._modes, ROWS):
                x = _random(rows, part.layout.depth)
                with self._checking(name, invariant):
                    ours = self._last_columns(x, part, len(plain), invariant)
                    _compare(ours, x @ plain.T, plain.norm())
        return part

    def _last_columns(self, x: Tensor, part: Part, count: int, invariant: bool) -> Tensor:
        x, codes = x.to(self.device, self.dtype), part.tensors.codes
        if codes.ndim == 3:
            chosen = torch.full([len(x), 1], len(codes) - 1, device=self.device, dtype=torch.int32)
            matrices = PackedMatrix((part,), torch.Size([len(codes), *part.layout[:2]]))
            routing = group_pairs(chosen, (matrices, None), invariant)
            return grouped_matmul(x, (matrices, None), routing, invariant)[:, -count:]
        linear(x, part, out := x.new_empty(len(x), part.layout.width), None, False, invariant)
        return out[:, -count:]

    @property
    def _name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "a CPU"

    @contextmanager
    def _checking(self, what: str, invariant: bool = False) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver each have their own
            remedy = "--no-batch-invariant" if invariant else "another torch, or --device cpu"
            raise LoadError(
                f"{what} failed its check on {self._name} with torch {torch.__version__} "
                f"({first_line(error) or type(error).__name__}): try {remedy}"
            ) from error


def _compare(ours: Tensor, expected: Tensor, usual: Tensor | None = None) -> None:
    """A row of few values may be short by chance, so its `usual` length can stand in."""
    ours, expected = ours.float().cpu().flatten(1), expected.flatten(1)
    lengths = expected.norm(dim=1) if usual is None else usual
    error = ((ours - expected).norm(dim=1) / (lengths + 1e-30)).max()
    if not error <= TOLERANCE:
        raise ArithmeticError(f"it is off the reference by {error:.0%}")


def _random(*shape: int, seed: int = 0) -> Tensor:
    """Values that bfloat16 holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


class _Inputs:
    """The same values for any back end."""

    def __init__(self, ops: Ops, invariant: bool) -> None:
        self.ops, self.span = ops, partial(_span, ops.block_size, invariant)

    def floats(self, *shape: int, seed: int = 0) -> Tensor:
        return _random(*shape, seed=seed).to(self.ops.device)

    def rows(self, *shape: int, seed: int = 0) -> Tensor:
        return self.floats(*shape, seed=seed).to(self.ops.dtype)

    def weight(self, *shape: int) -> Weight:
        return self.ops.pack(_random(*shape, seed=1) / 16, exact=True)


def _span(block_size: int, invariant: bool, tokens: int, start: int = 0) -> Span:
    blocks = list(range(-(-(start + tokens) // block_size)))
    return Span([0] * tokens, start, blocks, 1, invariant=invariant)


def _linear(inputs: _Inputs, rows: int) -> Tensor:
    inputs.ops.batch([inputs.span(1)])
    x, out = inputs.rows(300, 1024)[:rows], inputs.rows(300, 128)[:rows]
    inputs.ops.linear(x, inputs.weight(128, 1024), out, add=True)
    return out


def _rowwise(inputs: _Inputs) -> Tensor:
    ops, out = inputs.ops, inputs.rows(2, 128)
    x = ops.embed([5, 2], inputs.weight(8, 256)).view(2, 2, 128)
    ops.norm(x, inputs.floats(128), 1e-5, x)
    ops.rotary(x, inputs.floats(9, 2, 64), ops.batch([inputs.span(2, start=3)]))
    ops.swiglu(x.flatten(1), out)
    return out


def _attention(inputs: _Inputs, cut: int = 299) -> Tensor:
    """A prefill of `cut` tokens, then the rest of 300."""
    ops, out = inputs.ops, inputs.rows(300, 2, 128)
    q, k, v = (inputs.rows(300, heads, 128, seed=i) for i, heads in enumerate([2, 1, 1]))
    cache = ops.kv_cache(1, len(inputs.span(300).block_table), 1, 128)[0]
    for rows in slice(0, cut), slice(cut, 300):
        batch = ops.batch([inputs.span(rows.stop - rows.start, rows.start)])
        ops.attention(q[rows], k[rows], v[rows], cache, batch, Attention(0.09), out[rows])
    return out


def _experts(inputs: _Inputs) -> Tensor:
    ops, out = inputs.ops, inputs.rows(3, 128) * 0
    mlps = ExpertMlps(inputs.weight(4, 256, 128), inputs.weight(4, 128, 128), 4, 256)
    chosen = torch.tensor([[3, 0], [0, 1], [1, 3]], device=ops.device)
    ops.batch([inputs.span(3)])
    ops.routed_experts(inputs.rows(3, 128), chosen, inputs.floats(3, 2), mlps, out)
    return out


def _recurrent(inputs: _Inputs) -> Tensor:
    ops, floats = inputs.ops, inputs.floats
    plan = ops.batch([inputs.span(5)._replace(state=StateSlots(-1, ((5, 0),)))]).states
    assert plan
    x, out, decay, gain = inputs.rows(5, 128), inputs.rows(5, 2, 64), floats(5, 2), floats(5, 2)
    history, states = (
        ops.recurrent_states(1, 1, shape)[0] for shape in [(3, 128), scan_state_shape(2, 64, 64)]
    )
    ops.causal_conv(inputs.rows(5, 128), floats(4, 128), floats(128), True, history, plan, x)
    ops.scan_gates(x[:, :2], TimeSteps(-floats(2).abs(), floats(2)), x[:, 2:4], decay, gain)
    v = x.view(5, 2, 64)
    ops.scan(v, v, v, decay[..., None], gain, True, None, states, plan, out)
    ops.gated_norm(out, v, GatedNorm(floats(2, 64), 1e-6, True, False), out)
    return out


def _sampling(inputs: _Inputs) -> Tensor:
    """Each row has its token's place set."""
    inputs.ops.batch([inputs.span(1)])
    rows = [SamplingRow(0, 0, 0), SamplingRow(0, 0.6, 0.5, 5), SamplingRow(0, 0.4, 0.3, top_p=0.5)]
    tokens = inputs.ops.sample(inputs.rows(1, 9000), rows)
    return (torch.tensor(tokens)[:, None] == torch.arange(9000)).float()


CASES: dict[str, Callable[[_Inputs], Tensor]] = {
    "the matmul": lambda inputs: torch.cat([_linear(inputs, rows) for rows in ROWS]),
    "embedding, norm, rotation or SwiGLU": _rowwise,
    "attention": _attention,
    "the experts' matmul": _experts,
    "a recurrent layer": _recurrent,
    "sampling": _sampling,
}
