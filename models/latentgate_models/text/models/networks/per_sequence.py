"""A network with layers that we have no kernel for, such as sparse attention or ALiBi.

Each span runs transformers' own forward pass, on a cache of transformers' own, as a coroutine. The
passes meet at every linear layer, MLP and set of experts, which then runs once for all their rows.
So the weights are still read once a step.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from latentgate_models.ops import Ops, Span
from latentgate_models.text.core.cache_spec import CacheSpec, OpaqueSpec
from latentgate_models.text.models.layers.experts import RoutedExperts
from latentgate_models.text.models.layers.linear import Linear
from latentgate_models.text.models.layers.recurrent import replace_recurrent_layers
from latentgate_models.text.models.layers.rowwise import SwigluMlp
from latentgate_models.text.models.lora import Adapter, lora_segments
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.vision import prompt


class Feed(Enum):
    """What a network's cache can take."""

    CHUNKS = "chunks"
    TOKENS = "a prompt, and then single tokens"
    NOTHING = "nothing: every pass starts from the first token"


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    blocks: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that `forward` has for it
    attributes: dict[tuple[Any, str], Any] = field(default_factory=dict)  # by (module, name)


class _Call(NamedTuple):
    """A pass is waiting for this."""

    layer: Callable[..., Tensor]
    inputs: list[Tensor]  # each [..., width]
    stateful: bool  # it needs the rows of all the spans


class _Pass(greenlet):
    adapter: str | None
    sequence: _Sequence
    call: _Call

    def resume(self, *result: Tensor) -> None:
        """Modules that keep state in their attributes have this sequence's meanwhile."""
        attributes = self.sequence.attributes
        for (module, name), value in attributes.items():
            setattr(module, name, value)
        self.switch(*result)
        attributes.update({key: getattr(*key) for key in attributes})


class PerSequenceNetwork(Network):
    def __init__(
        self,
        network: Any,
        ops: Ops,
        adapters: Mapping[str, Adapter],
        feed: Feed = Feed.CHUNKS,
        recurrent_kernels: bool = False,
    ) -> None:
        super().__init__(network, ops, adapters)
        self._feed, self._sequences = feed, dict[int, _Sequence]()  # by state slot
        self._owners: dict[int, _Sequence] = {}  # by block
        if feed is Feed.TOKENS and network._supports_sdpa:  # eager scores grow with the square
            network.set_attn_implementation("sdpa")
        self._arguments = inspect.signature(network.forward).parameters
        recurrent = replace_recurrent_layers(self._text, self._step) if recurrent_kernels else []
        # The first layer's cache may not count the tokens.
        self._needs_positions = bool(recurrent) or (
            feed is Feed.TOKENS and "position_ids" in self._arguments
        )
        for module in self._text.modules():
            if module in recurrent or isinstance(module, Linear | SwigluMlp | RoutedExperts):
                module.forward = partial(_meet, module.forward, module in recurrent)
        unset = [
            (m, name) for m in self._text.modules() for name, x in vars(m).items() if x is None
        ]
        self._stateful: list[tuple[Any, str]] = []
        self._dry_run()
        self._stateful = [key for key in unset if isinstance(getattr(*key), Tensor)]
        self._token_bytes = _tensor_bytes(self._sequences.pop(0).cache) // 3

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [*super().cache_specs, OpaqueSpec(self._token_bytes)]

    @torch.no_grad()
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        self._begin(spans, copies)
        logits: list[list[Tensor]] = [[] for _ in spans]
        passes = [self._start(*each) for each in zip(spans, logits, strict=True)]
        while waiting := [each for each in passes if not each.dead]:
            first = min(waiting, key=lambda each: each.call.stateful)
            self._serve([each for each in waiting if each.call.layer == first.call.layer])
        parts = [part for own in logits for part in own]
        return torch.cat(parts).to(self._step.ops.dtype) if parts else torch.empty(0, 0)

    def _serve(self, passes: list[_Pass]) -> None:
        """They all wait for one layer."""
        shapes = [each.call.inputs[0].shape[:-1] for each in passes]
        rows = [shape.numel() for shape in shapes]
        adapters = [each.adapter for each in passes]
        self._step.lora_segments = {sum(rows): lora_segments(adapters, rows)}
        inputs = (
            torch.cat([x.reshape(-1, x.shape[-1]) for x in same])[None]
            for same in zip(*(each.call.inputs for each in passes), strict=True)
        )
        results = passes[0].call.layer(*inputs)[0].split(rows)
        for each, shape, result in zip(passes, shapes, results, strict=True):
            each.resume(result.view(*shape, result.shape[-1]))

    def _start(self, span: Span, logits: list[Tensor]) -> _Pass:
        """It runs up to its first shared layer."""
        slot = span.state.saves[-1][1] if span.state else 0
        if not span.start:
            self._sequences[slot] = _Sequence(attributes=dict.fromkeys(self._stateful))
            if self._feed is Feed.TOKENS and "cache" in self._arguments:  # it may return none
                self._sequences[slot].cache = {"cache": DynamicCache(config=self._network.config)}
        sequence = self._sequences[slot]
        self._take_blocks(sequence, span.block_table)
        started = _Pass(partial(self._run, sequence, span, logits))
        started.adapter, started.sequence = span.adapter, sequence
        started.resume()
        return started

    def _run(self, sequence: _Sequence, span: Span, logits: list[Tensor]) -> None:
        sequence.tokens += span.tokens
        end = len(sequence.tokens)
        if self._feed is Feed.CHUNKS:
            ends = [end]
        elif not span.outputs:
            return  # the tokens wait for the rest of their prompt
        elif self._feed is Feed.TOKENS and sequence.cached:
            ends = list(range(sequence.cached + 1, end + 1))
        else:
            ends = [end]
        for stop in ends:
            wanted = min(stop - (end - span.outputs), stop - sequence.cached)
            result = self._advance(sequence, stop, max(wanted, 1), span.images)
            if wanted > 0:
                logits.append(result[-wanted:])

    def _take_blocks(self, sequence: _Sequence, blocks: list[int]) -> None:
        """Blocks hold nothing here, but stand for the memory of a sequence's cache. So a sequence
        whose block has gone to another has stopped, and its cache is dropped."""
        for block in blocks[sequence.blocks :]:
            if earlier := self._owners.get(block):
                earlier.cache, earlier.attributes, earlier.tokens = {}, {}, []
            self._owners[block] = sequence
        sequence.blocks = len(blocks)

    def _advance(self, sequence: _Sequence, end: int, outputs: int, images: Any) -> Tensor:
        caches = self._feed is not Feed.NOTHING
        tokens = torch.tensor(
            [sequence.tokens[sequence.cached : end]], device=self._step.ops.device
        )
        options = dict(sequence.cache)
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = outputs
        if self._needs_positions:
            options["position_ids"] = torch.arange(sequence.cached, end, device=tokens.device)[None]
        if images:
            options |= self._image_arguments(sequence, end, images)
        output = self._network(input_ids=tokens, use_cache=caches, **options)
        if caches:
            returned = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
            sequence.cache, sequence.cached = dict([*returned.items()][:1]) or sequence.cache, end
            if not sequence.cache:
                raise ValueError("it returns no cache")
        return output.logits[0]

    def _image_arguments(self, sequence: _Sequence, end: int, images: Any) -> dict[str, Any]:
        whole = Span(sequence.tokens[:end], 0, [], 0, images=images)
        new = whole._replace(tokens=whole.tokens[sequence.cached :], start=sequence.cached)
        device, network, arguments = self._step.ops.device, self._network, dict[str, Any]()
        if (positions := prompt.rotary_positions([new])) is not None:
            arguments["position_ids"] = positions[:, None].to(device)
        if prompt.has_image_tokens(new):
            table = network.get_input_embeddings()
            arguments |= prompt.encoder_outputs([new], network.config.image_token_id, table)
            arguments |= prompt.token_types([whole], device)  # masks index them by position
        return arguments


def _meet(layer: Callable[..., Tensor], stateful: bool, *args: Any, **options: Any) -> Tensor:
    if not isinstance(current := getcurrent(), _Pass):  # within another such layer
        return layer(*args, **options)
    inputs = [*args, *options.values()]
    if stateful:
        inputs = [options["hidden_states"] if "hidden_states" in options else args[0]]
    current.call = _Call(layer, inputs, stateful)
    return current.parent.switch()


def _tensor_bytes(cache: Mapping[str, Any]) -> int:
    """Of the keys and values, which grow with a sequence."""
    layers = [layer for each in cache.values() for layer in getattr(each, "layers", [])]
    held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))
