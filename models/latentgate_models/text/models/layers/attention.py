"""Paged attention, behind transformers' attention interface.

What a layer caches is read off its first call: the shapes of its keys, the mask that the network
asks for, and whether an earlier layer had the same keys.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from latentgate_models.ops import Attention
from latentgate_models.text.core.cache_spec import AttentionSpec
from latentgate_models.text.models.layers.step import Step

# transformers asks only the first for masks. The second spares later passes that work.
FIRST_PASS, LATER_PASSES = "latentgate_first_pass", "latentgate"
BIDIRECTIONAL_PASS = "latentgate_bidirectional"  # its masks say which layers see ahead in an image
# Tensors that layers pass on, and that no attention function acts on.
UNUSED = {"position_ids", "logits_to_keep", "input_ids", "cache_position"}


class NotPagedError(Exception):
    """The message says what paged attention lacks."""


class Mask(NamedTuple):
    window: int | None = None
    chunked: bool = False


class _Layer(NamedTuple):
    cache: Hashable  # the call that owns its cache
    spec: AttentionSpec
    config: Attention


class PagedAttention:
    """The attention of all a network's layers. A module may attend several times in a pass."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._layers: dict[Hashable, _Layer] = {}
        self._calls: Counter[Any] = Counter()
        self._seen: list[tuple[Tensor, Tensor, _Layer]] = []  # keys and values of the first pass

    def begin(self, horizons: Tensor | None = None) -> None:
        """`horizons` are for the layers whose masks see ahead, in a `BIDIRECTIONAL_PASS`."""
        self._horizons = horizons
        self._calls.clear()
        self._seen.clear()

    def __call__(
        self,
        module: Any,
        query: Tensor,  # [1, heads, rows, head_dim]
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        step, call = self._step, (module, self._calls[module])
        self._calls[module] += 1
        if call not in self._layers:
            self._layers[call] = self._describe(call, query, key, value, attention_mask, options)
        cache, spec, config = self._layers[call]
        if getattr(attention_mask, "sees_ahead", False):
            config = replace(config, horizons=self._horizons)
        latent = getattr(module, "latent", None)
        q, k, v = (x[0].transpose(0, 1).to(step.ops.dtype) for x in (query, key, value))
        q, k, v = (_widened(x, spec.head_dim) for x in (latent.absorb(q) if latent else q, k, v))
        out = q.new_empty(q.shape)
        step.ops.attention(q, k, v, step.cache(cache, spec), step.batch, config, out)
        out = out[..., : value.shape[-1]]
        return (latent.expand(out) if latent else out.contiguous())[None], None

    def _describe(
        self,
        call: tuple[Any, int],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        options: dict[str, Any],
    ) -> _Layer:
        sinks = options.pop("s_aux", None)
        if others := {name for name, x in options.items() if isinstance(x, Tensor)} - UNUSED:
            raise NotPagedError(f"its attention takes `{min(others)}`")
        if attention_mask is not None and not hasattr(attention_mask, "described"):
            raise NotPagedError("its attention computes a mask of its own")
        if not query.shape[2] == key.shape[2] == self._step.batch.rows or query.shape[0] > 1:
            raise NotPagedError("its attention does not have one key for each token")
        mask = getattr(attention_mask, "described", Mask())
        config = Attention(
            options.get("scaling") or query.shape[-1] ** -0.5,
            mask.window,
            options.get("softcap"),
            None if sinks is None else sinks.flatten(),
            mask.chunked,
        )
        spec = AttentionSpec(key.shape[1], max(key.shape[-1], value.shape[-1]), mask.window)
        sharing = (e for k, v, e in self._seen if k is key and v is value and e.spec == spec)
        layer = _Layer(next((earlier.cache for earlier in sharing), call), spec, config)
        self._seen.append((key, value, layer))
        return layer


class PositionOffsets:
    """Stands for the cache of a layer that numbers its rows on from the cache's length."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def get_seq_length(self, _: int) -> Tensor:
        positions = self._step.batch.positions
        return positions - torch.arange(positions.shape[0], device=positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _widened(x: Tensor, head_dim: int) -> Tensor:
    """Zeros make keys and values of one size, and change no product."""
    if x.shape[-1] < head_dim:
        x = pad(x, (0, head_dim - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def _describe_mask(
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    config: Any,
    local_size: int | None = None,
    device: Any = None,
    **_: Any,
) -> Tensor:
    """A blank mask that carries its description."""
    mask: Any = torch.zeros(1, 1, q_length, kv_length, device=device)
    mask.described = Mask(local_size)
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        # A window lets the first token of the second chunk see the one before it.
        indices = torch.tensor([0, 0, local_size, local_size - 1], device=device)
        mask.described = Mask(local_size, chunked=not mask_function(*indices))
    return mask


def _look_ahead(
    q_length: int, mask_function: Callable[..., Tensor], device: Any = None, **_: Any
) -> Tensor:
    """A blank mask that says whether any row sees the next."""
    rows, first = torch.arange(q_length - 1, device=device), torch.tensor(0, device=device)
    mask: Any = torch.zeros((), device=device).expand(1, 1, q_length, q_length)
    mask.sees_ahead = bool(mask_function(first, first, rows, rows + 1).any())
    return mask


def _attend(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return module.paged_attention(module, *args, **options)


AttentionInterface.register(FIRST_PASS, _attend)
AttentionInterface.register(LATER_PASSES, _attend)
AttentionInterface.register(BIDIRECTIONAL_PASS, _attend)
AttentionMaskInterface.register(FIRST_PASS, _describe_mask)
AttentionMaskInterface.register(BIDIRECTIONAL_PASS, _look_ahead)
