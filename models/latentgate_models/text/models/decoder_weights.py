"""Reads a decoder's safetensors into a back end's layout, fusing projections of one input."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.loader.safetensors import TensorReader, refuse_unused
from latentgate_models.ops import Attention, Experts, Ops, Weight
from latentgate_models.text.models.decoder_config import DecoderConfig, NotNativeError
from latentgate_models.text.models.lora import Adapter, LowRank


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
    folder: Path, config: DecoderConfig, ops: Ops, adapters: Mapping[str, Adapter]
) -> Weights:
    reader = _Reader(folder, config, ops, adapters)
    embedding = ops.pack(reader.take("model.embed_tokens.weight"))
    # Some tied checkpoints store the head again. transformers unties one that differs.
    has_head = not config.tied or reader.differs("lm_head.weight", "model.embed_tokens.weight")
    weights = Weights(
        embedding,
        [reader.layer(f"model.layers.{i}", window) for i, window in enumerate(config.windows)],
        reader.vector("model.norm") * config.logit_scale,
        ops.pack(reader.take("lm_head.weight")) if has_head else embedding,
    )
    reader.check_all_taken()
    return weights


class _Reader:
    def __init__(
        self, folder: Path, config: DecoderConfig, ops: Ops, adapters: Mapping[str, Adapter]
    ) -> None:
        self._config, self._ops, self._adapters = config, ops, adapters
        self._folder = folder
        self._tensors = TensorReader(folder)

    def take(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise NotNativeError(f"weights without {name}")
        return self._tensors.read(name)

    def differs(self, name: str, other: str) -> bool:
        return name in self._tensors and not torch.equal(self.take(name), self.take(other))

    def check_all_taken(self) -> None:
        refuse_unused(self._folder, self._tensors.unread)
        for name, adapter in self._adapters.items():
            if adapter.unused:
                raise LoadError(
                    f"the adapter {name} changes {min(adapter.unused)}, which is not supported"
                )

    def vector(self, module: str) -> Tensor:
        return self.take(f"{module}.weight").to(self._ops.device, torch.float32, copy=True)

    def layer(self, at: str, window: int | None) -> Layer:
        attention = f"{at}.self_attn"
        return Layer(
            self.vector(f"{at}.input_layernorm"),
            self._projection(*(f"{attention}.{part}_proj" for part in "qkv")),
            (self.vector(f"{attention}.q_norm"), self.vector(f"{attention}.k_norm"))
            if self._config.qk_norm
            else None,
            Attention(self._config.attention_scale, window),
            self._projection(f"{attention}.o_proj"),
            self.vector(f"{at}.post_attention_layernorm"),
            self._mlp(at),
        )

    def _projection(self, *modules: str) -> Projection:
        parts = [self.take(f"{module}.weight") for module in modules]
        biases = [
            self.take(f"{m}.bias") for m in modules if m.split(".")[-1] in self._config.biased
        ]
        sizes = {module: part.shape for module, part in zip(modules, parts, strict=True)}
        fused = {name: adapter.fuse(sizes, self._ops) for name, adapter in self._adapters.items()}
        return Projection(
            self._ops.pack(torch.cat(parts), torch.cat(biases) if biases else None),
            sum(map(len, parts)),
            {name: change for name, change in fused.items() if change},
        )

    def _mlp(self, at: str) -> Dense | Experts:
        if f"{at}.mlp.gate_proj.weight" in self._tensors:
            fused = self._projection(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj")
            return Dense(fused, self._projection(f"{at}.mlp.down_proj"))
        block, parts = f"{at}.block_sparse_moe", ("w1", "w3", "w2")  # Mixtral's names
        if f"{block}.input_linear.weight" in self._tensors:  # Granite's come stacked
            names = "router.layer", "input_linear", "output_linear"
            router, gate_up, down = (self.take(f"{block}.{name}.weight") for name in names)
        else:
            if f"{block}.gate.weight" not in self._tensors:  # Qwen's
                block, parts = f"{at}.mlp", ("gate_proj", "up_proj", "down_proj")
            router = self.take(f"{block}.gate.weight")
            gate, up, down = (
                torch.stack(
                    [self.take(f"{block}.experts.{e}.{part}.weight") for e in range(len(router))]
                )
                for part in parts
            )
            gate_up = torch.cat([gate, up], 1)
        pack, config = self._ops.pack, self._config
        return Experts(
            pack(router, exact=True),
            pack(gate_up),
            pack(down),
            len(router),
            config.chosen_experts,
            config.normalize_experts,
        )
