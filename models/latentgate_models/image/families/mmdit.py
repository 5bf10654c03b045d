"""SD3's transformer, written over the operations and built from diffusers' module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image import linears
from latentgate_models.image.lora.adapters import Selection, Terms
from latentgate_models.ops import Weight
from latentgate_models.ops.cpu.dit import DitOps
from latentgate_models.ops.rounding import Precision


@dataclass(frozen=True)
class Linear:
    weight: Weight
    layers: dict[str, slice]  # diffusers' names for those that it joins, and their outputs


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    norms: tuple[Tensor, ...]  # of q and k, or none
    out: Linear | None


@dataclass(frozen=True)
class Half:
    """What a block does to one of its two streams. The text's last half only gives keys."""

    modulation: Linear
    chunks: int  # of its output: shift, gain and gate for each layer
    attention: Attention
    mlp: tuple[Linear, ...] = ()
    second: Attention | None = None  # SD3.5's attention over the image alone


@dataclass(frozen=True)
class Stream:
    """The image's or the text's activations, each [images, tokens, ...]."""

    x: Tensor
    normed: Tensor
    qkv: Tensor
    mixed: Tensor
    inner: Tensor
    modulation: Tensor  # [images, 9 * width]

    @classmethod
    def of(cls, ops: DitOps, name: str, images: int, tokens: int, heads: int, depth: int) -> Self:
        width = heads * depth
        return cls(
            x=ops.buffer(f"{name} x", images, tokens, width),
            normed=ops.buffer(f"{name} normed", images, tokens, width),
            qkv=ops.buffer(f"{name} qkv", images, tokens, 3, heads, depth),
            mixed=ops.buffer(f"{name} mixed", images, tokens, width),
            inner=ops.buffer(f"{name} inner", images, tokens, 4 * width),
            modulation=ops.buffer(f"{name} modulation", images, 9 * width),
        )


class Mmdit:
    def __init__(self, network: Any, threads: int, precision: Precision = "auto") -> None:
        self._ops = DitOps(threads, precision)
        self._names = {id(layer): name for name, layer in network.named_modules()}
        self._terms: dict[tuple[str, str], tuple[Weight, Weight, int]] = {}  # down, up and rank
        self._selection: Selection = ()
        self.config, self._pos_embed = network.config, network.pos_embed
        embed, pack = network.time_text_embed, self._pack
        self._time_proj = embed.time_proj
        self._embedders = [
            (pack(mlp.linear_1), pack(mlp.linear_2))
            for mlp in (embed.timestep_embedder, embed.text_embedder)
        ]
        self._patches, self._context_embedder = (
            pack(network.pos_embed.proj),
            pack(network.context_embedder),
        )
        self._blocks = [self._halves(block) for block in network.transformer_blocks]
        self._last_norm, self._head = pack(network.norm_out.linear), pack(network.proj_out)

    def adapt(self, terms: Terms) -> Callable[[Selection], None]:
        pack = partial(self._ops.pack, exact=True)
        for layer, own in terms.items():
            for adapter, (down, up) in own.items():
                self._terms[layer, adapter] = pack(down.flatten(1)), pack(up), len(down)
        return partial(setattr, self, "_selection")

    def __call__(
        self, x: Tensor, prompt_embeds: Tensor, pooled: Tensor, timestep: Tensor
    ) -> tuple[Tensor]:
        ops, config = self._ops, self.config
        (images, channels, height, width), side = x.shape, config.patch_size
        patches = F.pixel_unshuffle(x, side).flatten(2).mT  # [images, tokens, channels * side²]
        given = {
            "patches": patches,
            "prompt_embeds": prompt_embeds,
            "time_proj": self._time_proj(timestep),
            "pooled": pooled,
        }
        inputs = [ops.buffer(name, *each.shape).copy_(each) for name, each in given.items()]
        heads = config.num_attention_heads, config.attention_head_dim
        image = Stream.of(ops, "image", images, patches.shape[1], *heads)
        text = Stream.of(ops, "text", images, prompt_embeds.shape[1], *heads)
        image.x.copy_(self._pos_embed.cropped_pos_embed(height, width))
        key = x.shape, prompt_embeds.shape, self._selection
        ops.replay(key, lambda: self._forward(image, text, *inputs))
        grid = inputs[0].view(images, height // side, width // side, side, side, channels)
        return (grid.clone().permute(0, 5, 1, 3, 2, 4).reshape(x.shape),)

    def _forward(
        self,
        image: Stream,
        text: Stream,
        patches: Tensor,
        prompt_embeds: Tensor,
        *conditions: Tensor,
    ) -> None:
        """Leaves the velocity in `patches`."""
        ops, linear = self._ops, self._linear
        # The timestep and pooled prompt embedding, [images, width], conditions every adaLN.
        inner, temb = ops.buffer("temb", 2, len(patches), image.x.shape[2])
        for i, (x, (first, second)) in enumerate(zip(conditions, self._embedders, strict=True)):
            linear(x, first, inner)
            ops.silu(inner)
            linear(inner, second, temb, add=i > 0)
        ops.silu(temb)
        linear(patches, self._patches, image.x, add=True)
        linear(prompt_embeds, self._context_embedder, text.x)
        for halves in self._blocks:
            self._block(halves, (image, text), temb)
        gain, shift = self._modulation(temb, self._last_norm, 2, image)
        ops.modulate(image.x, shift, gain, image.normed)
        linear(image.normed, self._head, patches)

    def _block(self, halves: Sequence[Half], streams: Sequence[Stream], temb: Tensor) -> None:
        ops, continuing = self._ops, []
        for half, stream in zip(halves, streams, strict=True):
            chunks = self._modulation(temb, half.modulation, half.chunks, stream)
            shift, gain = chunks[:2] if half.mlp else chunks[::-1]
            self._project(half.attention, stream, shift, gain)
            if half.mlp:
                continuing.append((half, stream, chunks))
        ops.joint_attention([s.qkv for s in streams], [s.mixed for _, s, _ in continuing])
        for half, stream, chunks in continuing:
            if half.second:  # it reads the block's input, so it starts before the first is added
                self._project(half.second, stream, *chunks[6:8])
            self._add(stream.mixed, half.attention.out, chunks[2], stream)
            if half.second:
                ops.joint_attention([stream.qkv], [stream.mixed])
                self._add(stream.mixed, half.second.out, chunks[8], stream)
            ops.modulate(stream.x, chunks[3], chunks[4], stream.normed)
            self._linear(stream.normed, half.mlp[0], stream.inner)
            ops.gelu(stream.inner.flatten(0, 1))
            self._add(stream.inner, half.mlp[1], chunks[5], stream)

    def _modulation(self, temb: Tensor, weight: Linear, count: int, to: Stream) -> Sequence[Tensor]:
        out = to.modulation[:, : count * temb.shape[1]]
        self._linear(temb, weight, out)
        return out.chunk(count, 1)  # each [images, width]

    def _project(self, attention: Attention, stream: Stream, shift: Tensor, gain: Tensor) -> None:
        self._ops.modulate(stream.x, shift, gain, stream.normed)
        self._linear(stream.normed, attention.qkv, stream.qkv.flatten(2))
        for weight, heads in zip(attention.norms, stream.qkv.flatten(0, 1).unbind(1), strict=False):
            self._ops.norm(heads, weight, 1e-6, heads)

    def _add(self, x: Tensor, weight: Linear | None, gate: Tensor, stream: Stream) -> None:
        assert weight is not None
        self._linear(x, weight, stream.normed)
        self._ops.add_gated(stream.normed, gate, stream.x)

    def _linear(self, x: Tensor, weight: Linear, out: Tensor, add: bool = False) -> None:
        ops, x, out = self._ops, x.flatten(0, -2), out.flatten(0, -2)
        ops.linear(x, weight.weight, out, add)
        for lora in self._selection:
            for layer, columns in weight.layers.items():
                if term := self._terms.get((layer, lora.name)):
                    down, up, rank = term
                    narrow = ops.buffer("lora", len(x), rank)
                    ops.linear(x, down, narrow)
                    if lora.scale != 1:
                        ops.multiply(narrow, lora.scale)
                    ops.linear(narrow, up, out[:, columns], add=True)

    def _halves(self, block: Any) -> tuple[Half, Half]:
        def half(norm: Any, attention: Attention, mlp: Any, second: Any = None) -> Half:
            chunks = norm.linear.out_features // norm.linear.in_features
            layers = (self._pack(mlp.net[0].proj), self._pack(mlp.net[2])) if mlp else ()
            return Half(self._pack(norm.linear), chunks, attention, layers, second)

        def attention(qkv: Sequence[Any], norms: Sequence[Any], out: Any) -> Attention:
            weights = tuple(norm.weight for norm in norms if norm)
            return Attention(self._pack(*qkv), weights, out and self._pack(out))

        def of_image(a: Any) -> Attention:
            return attention((a.to_q, a.to_k, a.to_v), (a.norm_q, a.norm_k), a.to_out[0])

        a = block.attn
        projections = a.add_q_proj, a.add_k_proj, a.add_v_proj
        of_text = attention(projections, (a.norm_added_q, a.norm_added_k), a.to_add_out)
        return (
            half(block.norm1, of_image(a), block.ff, block.attn2 and of_image(block.attn2)),
            half(block.norm1_context, of_text, block.ff_context),
        )

    def _pack(self, *layers: Any) -> Linear:
        """The layers side by side."""
        weight = torch.cat([layer.weight.flatten(1) for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        exact = min(weight.shape) ** 2 < linears.LARGE  # rounding a narrow layer saves little
        size = len(layers[0].bias)
        names = {
            self._names[id(layer)]: slice(i * size, (i + 1) * size)
            for i, layer in enumerate(layers)
        }
        return Linear(self._ops.pack(linears.narrowest(weight), bias, exact), names)
