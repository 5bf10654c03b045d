"""Reads a decoder's weights into a back end's layout, fusing projections of one input."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from latentgate_models.loader.checkpoint import mismatch, read_tensors, refuse_unused
from latentgate_models.loader.lazy import stored
from latentgate_models.ops import Attention, Experts, Ops, Weight
from latentgate_models.ops.formats import Matrix, concatenate, dequantize, stack
from latentgate_models.text.models.decoder_config import DecoderConfig, NotNativeError
from latentgate_models.text.models.lora import Adapter, LowRank

# The router, gate and up or both in one, and down. Without {} for its number, experts are stacked.
EXPERT_NAMES = [
    ["mlp.gate.weight", *(f"mlp.experts.{{}}.{p}_proj.weight" for p in ("gate", "up", "down"))],
    ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    [f"block_sparse_moe.{p}.weight" for p in ("gate", *(f"experts.{{}}.w{i}" for i in "132"))],
    [f"block_sparse_moe.{p}.weight" for p in ("router.layer", "input_linear", "output_linear")],
]


@dataclass(frozen=True)
class Projection:
    weight: Weight
    columns: int
    adapters: dict[str, LowRank]


@dataclass(frozen=True)
class Dense:
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    qk_norms: tuple[Tensor, Tensor] | None
    attention: Attention
    output: Projection
    mlp_norm: Tensor
    mlp: Dense | Experts


@dataclass(frozen=True)
class Weights:
    embedding: Weight
    layers: list[Layer]
    norm: Tensor
    head: Weight


def read_weights(
    path: Path, config: DecoderConfig, ops: Ops, adapters: Mapping[str, Adapter]
) -> Weights:
    reader = _Reader(path, config, ops, adapters)
    # These two are the largest, so they are converted while little else is in memory.
    embedding, head = reader.embedding_and_head()
    layers = [reader.layer(f"model.layers.{i}", window) for i, window in enumerate(config.windows)]
    norm = reader.vector("model.norm", config.width) * config.logit_scale
    reader.check_all_taken()
    return Weights(embedding, layers, norm, head)


class _Reader:
    def __init__(
        self, path: Path, config: DecoderConfig, ops: Ops, adapters: Mapping[str, Adapter]
    ) -> None:
        self._path, self._config, self._ops, self._adapters = path, config, ops, adapters
        self._tensors = read_tensors(path)  # those not yet taken

    def check_all_taken(self) -> None:
        refuse_unused(self._path, self._tensors, self._tensors)
        for name, adapter in self._adapters.items():
            adapter.check_all_used(name)

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        shape, pack = (self._config.vocabulary, self._config.width), self._ops.pack
        table = self._take("model.embed_tokens.weight", *shape)
        if not self._config.tied or "lm_head.weight" in self._tensors:
            head = self._take("lm_head.weight", *shape)
            # Some tied checkpoints store the head again. transformers unties one that differs.
            if not (self._config.tied and torch.equal(dequantize(head), dequantize(table))):
                return pack(table), pack(head)
        both = pack(table)
        return both, both

    def vector(self, module: str, size: int) -> Tensor:
        vector = dequantize(self._take(f"{module}.weight", size))
        return vector.to(self._ops.device, torch.float32)

    def layer(self, at: str, window: int | None) -> Layer:
        config, attention = self._config, f"{at}.self_attn"
        width, head_dim = config.width, config.head_dim
        queries, keys = config.heads * head_dim, config.kv_heads * head_dim
        return Layer(
            self.vector(f"{at}.input_layernorm", width),
            self._projection(attention, width, q_proj=queries, k_proj=keys, v_proj=keys),
            (
                self.vector(f"{attention}.q_norm", head_dim),
                self.vector(f"{attention}.k_norm", head_dim),
            )
            if config.qk_norm
            else None,
            Attention(config.attention_scale, window),
            self._projection(attention, queries, o_proj=width),
            self.vector(f"{at}.post_attention_layernorm", width),
            self._dense(at) if f"{at}.mlp.gate_proj.weight" in self._tensors else self._experts(at),
        )

    def _take(self, name: str, *shape: int) -> Matrix:
        if name not in self._tensors:
            raise NotNativeError(f"weights without {name}")
        if (tensor := self._tensors.pop(name)).shape != shape:
            raise mismatch(self._path, name, tensor.shape, shape)
        return stored(tensor)

    def _projection(self, at: str, depth: int, **columns: int) -> Projection:
        """One for all the modules that `columns` names, which share their input."""
        sizes = {f"{at}.{name}": torch.Size([count, depth]) for name, count in columns.items()}
        weight = concatenate([self._take(f"{name}.weight", *size) for name, size in sizes.items()])
        biases = [
            dequantize(self._take(f"{at}.{name}.bias", count))
            for name, count in columns.items()
            if name in self._config.biased
        ]
        fused = {name: adapter.fuse(sizes, self._ops) for name, adapter in self._adapters.items()}
        return Projection(
            self._ops.pack(weight, torch.cat(biases) if biases else None),
            sum(columns.values()),
            {name: change for name, change in fused.items() if change},
        )

    def _dense(self, at: str) -> Dense:
        width, inner = self._config.width, self._config.mlp_width
        gate_up = self._projection(f"{at}.mlp", width, gate_proj=inner, up_proj=inner)
        return Dense(gate_up, self._projection(f"{at}.mlp", inner, down_proj=width))

    def _experts(self, at: str) -> Experts:
        config, pack = self._config, self._ops.pack
        count, width, inner = config.experts, config.width, config.expert_width
        fitting = (names for names in EXPERT_NAMES if f"{at}.{names[1].format(0)}" in self._tensors)
        router, *gate_up, down = next(fitting, EXPERT_NAMES[0])

        def stacked(name: str, columns: int, depth: int) -> Matrix:
            if "{}" not in name:
                return self._take(f"{at}.{name}", count, columns, depth)
            return stack(
                [self._take(f"{at}.{name.format(e)}", columns, depth) for e in range(count)]
            )

        each = 2 * inner // len(gate_up)
        return Experts(
            pack(self._take(f"{at}.{router}", count, width), exact=True),
            pack(concatenate([stacked(name, each, width) for name in gate_up])),
            pack(stacked(down, width, inner)),
            count,
            config.chosen_experts,
            config.normalize_experts,
        )
