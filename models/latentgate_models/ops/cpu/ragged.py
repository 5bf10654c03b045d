"""A DiT's operations for sequences of unequal length. Tokens are [rows, width], with no padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentgate_models.ops.cpu.dit import DitOps
from latentgate_models.ops.cpu.encoder import EncoderOps
from latentgate_models.ops.cpu.kernels import ragged

NO_SHIFT = torch.empty(0, 1)


class Projections(NamedTuple):
    """One stream's share of a joint attention."""

    qkv: Sequence[Tensor]  # each [rows, heads * head_dim]
    norms: Tensor  # [2, head_dim], the weights of the RMS norms of q and k
    eps: float
    rope: Tensor  # [rows, head_dim / 2], complex


class Layout:
    """Where the rows of several streams stand once each sequence's are together."""

    def __init__(self, *sequences: Tensor) -> None:
        """For each stream, the sequence of each row."""
        joined = torch.cat(sequences)
        self.places = joined.argsort(stable=True).argsort().int().split([*map(len, sequences)])
        self.starts = [0, *joined.bincount().cumsum(0).tolist()]


class RaggedOps(DitOps, EncoderOps):
    """`owners` gives each row of x its row of `gain`, `shift` or `gate`."""

    def layer_norm(
        self, x: Tensor, eps: float, owners: Tensor, gain: Tensor, shift: Tensor
    ) -> Tensor:
        return self._modulate(x, ragged.LAYER_NORM, eps, owners, gain, shift, torch.empty_like(x))

    def rms_norm(self, x: Tensor, eps: float, owners: Tensor, gain: Tensor) -> Tensor:
        shift, out = torch.zeros_like(gain), torch.empty_like(x)
        return self._modulate(x, ragged.RMS_NORM, eps, owners, gain, shift, out)

    def add(self, change: Tensor, owners: Tensor, gate: Tensor, x: Tensor) -> None:
        """x += gate change"""
        self._modulate(change, ragged.PLAIN, 0.0, owners, gate, NO_SHIFT, x)

    def add_normed(
        self, change: Tensor, eps: float, owners: Tensor, gate: Tensor, x: Tensor
    ) -> None:
        """x += gate rms_norm(change)"""
        self._modulate(change, ragged.RMS_NORM, eps, owners, gate, NO_SHIFT, x)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) up, in the place of `gate`."""
        self.silu(gate)
        self._launch(ragged.multiply, len(gate), up, gate)
        return gate

    def attend(self, streams: Sequence[Projections], layout: Layout) -> list[Tensor]:
        """Each token attends to its sequence's tokens in all of `streams`."""
        head_dim, width = streams[0].norms.shape[1], streams[0].qkv[0].shape[1]
        joint = self.buffer("joint", layout.starts[-1], 3, width // head_dim, head_dim)
        for (qkv, norms, eps, rope), places in zip(streams, layout.places, strict=True):
            heads = (each.unflatten(1, (-1, head_dim)) for each in qkv)
            angles = torch.view_as_real(rope).flatten(1)
            self._launch(ragged.place_qkv, len(places), *heads, norms, eps, angles, places, joint)
        q, k, v = joint.unbind(1)
        mixed = self.bidirectional_attention(q, k, v, layout.starts).flatten(1)
        outs = [mixed.new_empty(len(places), width) for places in layout.places]
        for places, out in zip(layout.places, outs, strict=True):
            self.take(mixed, places, out)
        return outs

    def _modulate(self, x: Tensor, norm: int, eps: float, *tensors: Tensor) -> Tensor:
        self._launch(ragged.modulate, len(x), x, norm, eps, *tensors)
        return tensors[-1]
