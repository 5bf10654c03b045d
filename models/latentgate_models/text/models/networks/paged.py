"""A network of transformers with all the step's spans in one long row, over our cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from latentgate_models.ops import AsyncOps, Ops, Span
from latentgate_models.text.models.layers import attention, rotary
from latentgate_models.text.models.layers.latent import compress_cache
from latentgate_models.text.models.layers.recurrent import replace_recurrent_layers
from latentgate_models.text.models.lora import Adapter
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.vision import prompt

TRACED_ROWS = 64  # where steps are not padded: in larger ones Python hardly counts
# torch computes the end of a tensor without vectors, and there these round differently.
UNEVEN = {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus}
VECTORS = 64  # numbers in a turn of torch's widest loop, or a multiple


class PagedNetwork(Network):
    def __init__(self, network: Any, ops: Ops, adapters: Mapping[str, Adapter]) -> None:
        super().__init__(network, ops, adapters)
        self._attention = attention.PagedAttention(self._step)
        self._inputs: dict[tuple[str, int], Tensor] = {}
        self._token_ids = ops.token_ids if isinstance(ops, AsyncOps) else torch.tensor
        replace_recurrent_layers(self._text, self._step)
        rotaries: dict[Any, rotary.Rotary] = {}
        module: Any
        for module in self._text.modules():
            module.paged_attention = self._attention
            # It reads the tokens, which would keep the pass out of a CUDA graph.
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
            rotary.use_rotary_kernel(module, self._step, rotaries)
            self.short_context = rotary.fix_frequencies(module, self._step) or self.short_context
            if ops.device.type == "cpu":  # the CUDA kernel's tiles cannot hold a head so large
                compress_cache(module, ops)
            if getattr(module, "attn_temperature_tuning", False):
                offsets = {"cache": attention.PositionOffsets(self._step)}
                module.register_forward_pre_hook(
                    lambda _, args, options, more=offsets: (args, options | more), with_kwargs=True
                )
        # Tokens are looked up before the pass, which may be a replay.
        table = network.get_input_embeddings()
        self.embed, table.forward = table.forward, lambda _: self._embedded.clone()
        self._use_attention(attention.FIRST_PASS)
        self._dry_run()
        self._use_attention(attention.LATER_PASSES)

    @property
    def network(self) -> Any:
        return self._network

    @torch.no_grad()
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        self._begin(spans, copies)
        self._traced = self._prepare_trace(spans)
        step, batch = self._step, self._step.batch
        ids = self._token_ids([token for span in spans for token in span.tokens])
        tokens = self._hold("tokens", ids)
        self._embedded = self._hold("embeddings", self.embed(ids[None])[0])[None]
        # These are for the rotary embedding alone: the cache and the masks go by the spans.
        if (positions := prompt.rotary_positions(spans)) is not None:
            positions = self._hold("positions", positions.T).T
        if self.short_context:
            flags = [span.long_rope for span in spans for _ in span.tokens]
            step.long_rope = self._hold("long_rope", torch.tensor(flags))

        def run(horizons: Tensor | None = None, **images: Any) -> Tensor:
            self._attention.begin(horizons)
            makes_masks = not step.bound or horizons is not None
            with _SameRounding():
                logits: Tensor = self._network(
                    input_ids=tokens[None],
                    position_ids=(batch.positions.long() if positions is None else positions)[
                        ..., None, :
                    ],
                    # With none, a pass that makes masks would look for sequences in the positions.
                    attention_mask=torch.ones_like(tokens[None]) if makes_masks else None,
                    logits_to_keep=batch.outputs.long(),
                    use_cache=False,
                    **images,
                ).logits[0]
            if not step.bound:
                self._all_logits = logits.shape[0] > batch.outputs.shape[0]  # no `logits_to_keep`
            if self._all_logits:
                logits = logits[batch.outputs.long()]
            return logits.to(step.ops.dtype).contiguous()

        if any(map(prompt.has_image_tokens, spans)):
            return self._with_images(spans, run)
        if not self._traced:
            return run()
        key = id(self), batch.shape, tuple(step.lora_segments.values()), positions is None
        return step.ops.trace(key, run)[: sum(span.outputs for span in spans)]

    def _prepare_trace(self, spans: Sequence[Span]) -> bool:
        """Whether the step is traced. If so, it takes the back end's padded batch, if any."""
        step = self._step
        if not step.bound or any(map(prompt.has_image_tokens, spans)):
            return False
        if not (padded := step.batch.padded):
            return step.batch.rows <= TRACED_ROWS
        # An adapter's rows are looked up by their count, which padding makes that of the outputs.
        if padded.shape is None or any(span.adapter for span in spans):
            return False
        step.batch, step.lora_segments = padded, {padded.rows: ()}
        return True

    def _with_images(self, spans: Sequence[Span], run: Callable[..., Tensor]) -> Tensor:
        device, image_token = self._step.ops.device, self._network.config.image_token_id
        images = prompt.encoder_outputs(spans, image_token, self.embed)
        images |= prompt.token_types(spans, device)
        if (horizons := prompt.horizons(spans)) is None:
            return run(**images)
        self._use_attention(attention.BIDIRECTIONAL_PASS)
        try:
            return run(horizons.to(device), **images)
        finally:
            self._use_attention(attention.LATER_PASSES)

    def _hold(self, name: str, values: Tensor) -> Tensor:
        """On the device. In a traced step it is padded, and at one address for each shape."""
        device, rows = self._step.ops.device, self._step.batch.rows
        if not self._traced:
            return values.to(device, non_blocking=True)
        room = 1 << (rows - 1).bit_length()
        if (held := self._inputs.get((name, room))) is None:
            held = values.new_zeros(room, *values.shape[1:], device=device)
            self._inputs[name, room] = held
        held[: len(values)].copy_(values, non_blocking=True)
        return held[:rows]

    def _use_attention(self, implementation: str) -> None:
        for module in self._network, *self._text.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation_internal = implementation  # not in its towers' configs


class _SameRounding(TorchFunctionMode):
    """Keeps a row's activations from depending on its place in the batch."""

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in UNEVEN or not args[0].is_cpu or (kwargs and kwargs.get("inplace")):
            return func(*args, **kwargs or {})
        x, flat = args[0], args[0].contiguous().view(-1)
        if gap := -len(flat) % VECTORS:
            flat = functional.pad(flat, (0, gap))
        return func(flat, *args[1:], **kwargs or {})[: x.numel()].view(x.shape)
