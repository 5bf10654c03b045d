"""Rotary embeddings for rows of many sequences: our kernel, and frequencies chosen by row."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from latentgate_models.ops import Ops
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.models.layers.step import Step

APPLY = "apply_rotary_pos_emb"


class Rotary:
    """Stands for a family's `apply_rotary_pos_emb(q, k, cos, sin)`, where that rotates halves."""

    def __init__(self, step: Step, original: Callable[..., Any]) -> None:
        self._step, self._original = step, original
        self._halves: dict[tuple[int, int], int | None] = {}  # by the sizes of a head and of cos
        self._table: tuple[Tensor, ...] = ()  # the last cos, its table, and the rows' numbers

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != 4 or [getattr(x, "ndim", 0) for x in args] != [4, 4, 3, 3]:
            return self._original(*args, **options)
        q, k, cos, sin = args  # [1, heads, rows, head_dim] and [1, rows, rotated]
        if (sizes := (q.shape[-1], cos.shape[-1])) not in self._halves:
            self._halves[sizes] = self._find_half(*sizes)
        if not (half := self._halves[sizes]) or q.stride(-1) != 1 or k.stride(-1) != 1:
            return self._original(*args)
        if not self._table or self._table[0] is not cos:
            table, rows = _table(cos, sin, half), self._step.batch.positions
            self._table = cos, table, torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
        self._rotate(self._step.ops, (q, k), *self._table[1:])
        return q, k

    def _rotate(self, ops: Ops, heads: tuple[Tensor, ...], table: Tensor, rows: Tensor) -> None:
        batch = replace(self._step.batch, positions=rows)
        for x in heads:
            ops.rotary(x[0, ..., : 2 * table.shape[2]].transpose(0, 1), table, batch)

    def _find_half(self, head_dim: int, size: int) -> int | None:
        """cos has each angle twice, or once. None if the function does something else."""
        x = torch.arange(6.0 * head_dim).sin().view(1, 2, 3, head_dim)
        for half in size // 2, size:
            if size % half or 2 * half > head_dim:
                continue
            angles = torch.arange(3.0 * half).view(1, 3, half).repeat(1, 1, size // half)
            ours, cos, sin = x.clone(), angles.cos(), angles.sin()
            self._rotate(ReferenceOps(), (ours,), _table(cos, sin, half), torch.arange(3))
            if all(torch.allclose(y, ours, atol=1e-5) for y in self._original(x, x, cos, sin)):
                return half
        return None


def _table(cos: Tensor, sin: Tensor, half: int) -> Tensor:
    return torch.stack([cos[0, :, :half], sin[0, :, :half]], 1).float()


def use_rotary_kernel(module: Any, step: Step, shared: dict[Any, Rotary]) -> None:
    """The module's own `forward`, with a `Rotary` under that name. Its class is left alone."""
    forward = inspect.unwrap(type(module).forward)
    if APPLY not in forward.__code__.co_names or APPLY not in forward.__globals__:
        return
    original = forward.__globals__[APPLY]
    scope = forward.__globals__ | {APPLY: shared.setdefault(original, Rotary(step, original))}
    own = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(own, module)


def fix_frequencies(embedding: Any, step: Step) -> int | None:
    """transformers picks frequencies by the batch's last position, which would mix sequences.

    Returns the length past which LongRoPE takes its long ones, if the module has it.
    """
    kind = getattr(embedding, "rope_type", None)
    if kind == "dynamic":  # it changes only past the model's context
        embedding.rope_type = "default"
    if kind != "longrope":
        return None
    limit: int = embedding.config.rope_parameters["original_max_position_embeddings"]
    original = embedding.forward

    def forward(x: Tensor, position_ids: Tensor) -> Any:
        short = original(x, position_ids.clamp(max=limit - 1))
        long = original(x, torch.cat([position_ids, position_ids[:, :1] + limit], 1))
        return tree_map(
            lambda a, b: torch.where(step.long_rope[:, None], b[:, :-1], a), short, long
        )

    embedding.forward = forward
    return limit
