"""transformers' network over many inputs at once, with no padding.

They are packed end to end in one row, which only attention takes apart. A network that gives
another result that way, as one with relative positions does, runs inputs of equal length together.
"""

import inspect
import logging
from collections import defaultdict
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from latentgate_models.loader.checkpoint import read_config, require_weights
from latentgate_models.ops import Attention, Ops, Span
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.cpu.encoder import EncoderOps, swap_layers
from latentgate_models.text.models.transformers_loader import load_network
from latentgate_models.text.pooling.config import TASKS, PoolingConfig
from latentgate_models.text.pooling.inputs import Input

logger = logging.getLogger(__name__)

IMPLEMENTATION = "latentgate_packed"
WIDE = None, torch.float32  # older configs state no type
CLASSES = "AutoModel", "AutoModelForSequenceClassification", "AutoModelForCausalLM"


class PoolingNetwork:
    def __init__(self, config: PoolingConfig, ops: Ops) -> None:
        require_weights(folder := config.transformer.folder)
        self._ops = ops = EncoderOps(ops.threads, ops.precision) if isinstance(ops, CpuOps) else ops
        self._one_row = config.task != TASKS[0]  # of logits, and not one for each token
        kind, options = getattr(transformers, CLASSES[TASKS.index(config.task)]), dict[str, Any]()
        own = read_config(folder)
        if not self._one_row:  # checkpoints may lack the pooler, which no embedding depends on
            accepted = inspect.signature(transformers.MODEL_MAPPING[type(own)]).parameters
            options |= {"add_pooling_layer": False} if "add_pooling_layer" in accepted else {}
        if isinstance(ops, EncoderOps) and ops.precision == "auto" and own.dtype in WIDE:
            options["dtype"] = torch.float16  # which is multiplied at twice the rate
        self._network = network = load_network(kind, folder, ops, **options)
        text = network.config.get_text_config()
        # RoBERTa's positions start after its padding token's id, and skip that token.
        self._embeddings = getattr(network.base_model, "embeddings", None)
        self._padding: int | None = getattr(self._embeddings, "padding_idx", None)
        first = 0 if self._padding is None else self._padding + 1
        self.positions, self.vocabulary = text.max_position_embeddings - first, text.vocab_size
        if isinstance(ops, EncoderOps):
            swap_layers(network, ops)
        keeps = "logits_to_keep" in inspect.signature(network.forward).parameters
        self._last_only = {"logits_to_keep": 1} if keeps else {}
        self._kv_cache: Tensor | None = None
        self.packs = self._try_packing(text)

    @torch.inference_mode()
    def forward(self, inputs: list[Input]) -> list[Tensor]:
        """Each input's hidden states [tokens, width], or its logits [1, labels]."""
        return self._packed(inputs) if self.packs else self._by_length(inputs)

    def _by_length(self, inputs: list[Input]) -> list[Tensor]:
        groups, outputs = defaultdict(list), dict[int, Tensor]()
        for i, each in enumerate(inputs):
            # Decoders' classifiers take one input at a time where they have no padding token.
            groups[i if self._one_row else len(each.tokens)].append(i)
        for members in groups.values():
            tensors = self._tensors([inputs[i] for i in members], len(members))
            output = self._network(**tensors, **self._last_only)[0]
            if self._one_row:
                output = output.view(len(members), -1, output.shape[-1])[:, -1:]
            outputs.update(zip(members, output, strict=True))
        return [outputs[i] for i in range(len(inputs))]

    def _packed(self, inputs: list[Input]) -> list[Tensor]:
        lengths, network = [len(each.tokens) for each in inputs], self._network
        starts = [0, *accumulate(lengths)]
        arguments = self._tensors(inputs, 1)
        positions = torch.cat(list(map(self._positions, arguments["input_ids"][0].split(lengths))))
        arguments |= {"position_ids": positions[None], "packing": (self, starts)}
        if not self._one_row:
            return list(network(**arguments)[0][0].split(lengths))
        if head := getattr(network, "score", None) or network.get_output_embeddings():
            hidden = network.base_model(**arguments)[0]
            rows = [starts[i] + self._scored(each.tokens) for i, each in enumerate(inputs)]
            return list(head(hidden[0, rows, None]))
        # An encoder's classifier reads first tokens, so the last layer hands those on as a batch.
        layers = next(each for each in network.modules() if isinstance(each, nn.ModuleList))
        with layers[-1].register_forward_hook(lambda _, __, x: x[0, starts[:-1], None]):
            return list(network(**arguments)[0][:, None])

    def _scored(self, tokens: list[int]) -> int:
        """A decoder's last token. A classifier passes over its padding token, often its EOS."""
        classifies = hasattr(self._network, "score")
        padding = self._network.config.get_text_config().pad_token_id if classifies else None
        return next((i for i in reversed(range(len(tokens))) if tokens[i] != padding), 0)

    def _tensors(self, inputs: list[Input], rows: int) -> dict[str, Any]:
        columns = {"input_ids": [each.tokens for each in inputs]}
        if any(each.types for each in inputs):
            columns["token_type_ids"] = [each.types or [0] * len(each.tokens) for each in inputs]
        return {
            name: torch.tensor(list(chain(*lists)), device=self._ops.device).view(rows, -1)
            for name, lists in columns.items()
        }

    def _positions(self, tokens: Tensor) -> Tensor:
        if self._padding is None:
            return torch.arange(len(tokens), device=tokens.device)
        real = tokens != self._padding
        return real.cumsum(0) * real + self._padding

    def _try_packing(self, config: Any) -> bool:
        kinds = getattr(config, "layer_types", None)
        windowed = (
            set(kinds) != {"full_attention"} if kinds else getattr(config, "sliding_window", 0)
        )
        noise = torch.Generator().manual_seed(0)
        lengths = [min(length, self.positions) for length in (5, 37, 2)]
        inputs = [
            Input(torch.randint(self.vocabulary, [n], generator=noise).tolist()) for n in lengths
        ]
        network, usual = self._network, self._network.config._attn_implementation
        network.config.use_cache = False
        if not windowed and network._supports_attention_backend:
            with torch.inference_mode():
                expected = torch.cat(self._by_length(inputs)).float()
                network.set_attn_implementation(IMPLEMENTATION)
                try:
                    error = torch.cat(self._packed(inputs)) - expected
                    if error.norm() < 0.03 * expected.norm():
                        return True
                except (RuntimeError, TypeError, ValueError, IndexError):
                    logger.debug("packing failed", exc_info=True)
            network.set_attn_implementation(usual)
        logger.info("%s does not pack: only inputs of equal length share a pass", config.model_type)
        return False

    def attend(self, q: Tensor, k: Tensor, v: Tensor, starts: list[int], how: Attention) -> Tensor:
        """Causal. Each layer attends as soon as it has stored, so all use one layer of cache."""
        ops, spans, blocks = self._ops, [], 0
        for start, end in pairwise(starts):
            first, blocks = blocks, blocks - (start - end) // ops.block_size
            spans.append(Span([0] * (end - start), 0, list(range(first, blocks)), 0))
        if self._kv_cache is None or len(self._kv_cache) < blocks:
            self._kv_cache = ops.kv_cache(1, 2 * blocks, *k.shape[1:])[0]
        q, k, v = (x.contiguous() for x in (q, k, v))
        ops.attention(q, k, v, self._kv_cache, ops.batch(spans), how, out := torch.empty_like(q))
        return out

    def attend_both_ways(
        self, q: Tensor, k: Tensor, v: Tensor, starts: list[int], scale: float
    ) -> Tensor:
        if k.shape[1] < q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        if isinstance(self._ops, EncoderOps):
            return self._ops.bidirectional_attention(q, k, v, starts, scale)
        return padded_attention(q * (scale * q.shape[2] ** 0.5), k, v, starts)


def padded_attention(q: Tensor, k: Tensor, v: Tensor, starts: list[int]) -> Tensor:
    """Bidirectional, in plain torch. Only attention sees the padding."""
    lengths = [end - start for start, end in pairwise(starts)]
    real = pad_sequence(q.new_ones(len(q), dtype=torch.bool).split(lengths), batch_first=True)
    q, k, v = (pad_sequence(x.split(lengths), batch_first=True).transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2)[real]


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, rows, head_dim]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    packing: tuple[PoolingNetwork, list[int]],
    scaling: float,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    network, starts = packing
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if getattr(module, "is_causal", False) if is_causal is None else is_causal:
        return network.attend(q, k, v, starts, Attention(scaling))[None], None
    return network.attend_both_ways(q, k, v, starts, scaling)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
