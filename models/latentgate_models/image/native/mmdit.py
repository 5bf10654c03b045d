"""SD3's transformer, written over the operations and built from diffusers' module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.native.linears import narrowest
from latentgate_models.image.native.ops import DitOps
from latentgate_models.ops import Weight


@dataclass(frozen=True)
class Attention:
    qkv: Weight
    norms: tuple[Tensor, ...]  # of q and k, or none
    out: Weight | None


@dataclass(frozen=True)
class Half:
    """What a block does to one of its two streams. The text's last half only gives keys."""

    modulation: Weight
    chunks: int  # of its output: shift, gain and gate for each layer
    attention: Attention
    mlp: tuple[Weight, ...] = ()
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
    def __init__(self, network: Any, threads: int) -> None:
        self._ops = DitOps(threads)
        self.config, self._places = network.config, network.pos_embed
        embed, pack = network.time_text_embed, self._pack
        self._waves = embed.time_proj
        self._embedders = [
            (pack(mlp.linear_1), pack(mlp.linear_2))
            for mlp in (embed.timestep_embedder, embed.text_embedder)
        ]
        self._patches, self._words = pack(network.pos_embed.proj), pack(network.context_embedder)
        self._blocks = [self._halves(block) for block in network.transformer_blocks]
        self._last_norm, self._head = pack(network.norm_out.linear), pack(network.proj_out)

    def __call__(self, x: Tensor, words: Tensor, pooled: Tensor, time: Tensor) -> tuple[Tensor]:
        ops, config = self._ops, self.config
        (images, channels, height, width), side = x.shape, config.patch_size
        patches = F.pixel_unshuffle(x, side).flatten(2).mT  # [images, tokens, channels * side²]
        given = {"patches": patches, "words": words, "waves": self._waves(time), "pooled": pooled}
        inputs = [ops.buffer(name, *each.shape).copy_(each) for name, each in given.items()]
        heads = config.num_attention_heads, config.attention_head_dim
        image = Stream.of(ops, "image", images, patches.shape[1], *heads)
        text = Stream.of(ops, "text", images, words.shape[1], *heads)
        image.x.copy_(self._places.cropped_pos_embed(height, width))
        ops.replay((x.shape, words.shape), lambda: self._forward(image, text, *inputs))
        grid = inputs[0].view(images, height // side, width // side, side, side, channels)
        return (grid.clone().permute(0, 5, 1, 3, 2, 4).reshape(x.shape),)

    def _forward(
        self, image: Stream, text: Stream, patches: Tensor, words: Tensor, *told: Tensor
    ) -> None:
        """Leaves the velocity in `patches`."""
        ops, linear = self._ops, self._linear
        # The summary of the time and the prompt, [images, width], steers every adaLN.
        inner, summary = ops.buffer("summary", 2, len(patches), image.x.shape[2])
        for i, (x, (first, second)) in enumerate(zip(told, self._embedders, strict=True)):
            ops.linear(x, first, inner)
            ops.silu(inner)
            ops.linear(inner, second, summary, add=i > 0)
        ops.silu(summary)
        linear(patches, self._patches, image.x, add=True)
        linear(words, self._words, text.x)
        for halves in self._blocks:
            self._block(halves, (image, text), summary)
        gain, shift = self._modulation(summary, self._last_norm, 2, image)
        ops.modulate(image.x, shift, gain, image.normed)
        linear(image.normed, self._head, patches)

    def _block(self, halves: Sequence[Half], streams: Sequence[Stream], summary: Tensor) -> None:
        ops, going_on = self._ops, []
        for half, stream in zip(halves, streams, strict=True):
            chunks = self._modulation(summary, half.modulation, half.chunks, stream)
            shift, gain = chunks[:2] if half.mlp else chunks[::-1]
            self._project(half.attention, stream, shift, gain)
            if half.mlp:
                going_on.append((half, stream, chunks))
        ops.joint_attention([s.qkv for s in streams], [s.mixed for _, s, _ in going_on])
        for half, stream, chunks in going_on:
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

    def _modulation(
        self, summary: Tensor, weight: Weight, count: int, to: Stream
    ) -> Sequence[Tensor]:
        out = to.modulation[:, : count * summary.shape[1]]
        self._ops.linear(summary, weight, out)
        return out.chunk(count, 1)  # each [images, width]

    def _project(self, attention: Attention, stream: Stream, shift: Tensor, gain: Tensor) -> None:
        self._ops.modulate(stream.x, shift, gain, stream.normed)
        self._linear(stream.normed, attention.qkv, stream.qkv.flatten(2))
        for weight, heads in zip(attention.norms, stream.qkv.flatten(0, 1).unbind(1), strict=False):
            self._ops.norm(heads, weight, 1e-6, heads)

    def _add(self, x: Tensor, weight: Weight, gate: Tensor, stream: Stream) -> None:
        self._linear(x, weight, stream.normed)
        self._ops.add_gated(stream.normed, gate, stream.x)

    def _linear(self, x: Tensor, weight: Weight, out: Tensor, add: bool = False) -> None:
        self._ops.linear(x.flatten(0, 1), weight, out.flatten(0, 1), add)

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

    def _pack(self, *layers: Any) -> Weight:
        """The layers side by side."""
        weight = torch.cat([layer.weight.flatten(1) for layer in layers])
        return self._ops.pack(narrowest(weight), torch.cat([layer.bias for layer in layers]))
