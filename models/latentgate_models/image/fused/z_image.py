"""Z-Image's transformer."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_z_image import SEQ_MULTI_OF
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.fused.base import FusedTransformer, Stream, owners, project
from latentgate_models.ops.cpu.ragged import Layout

PATCH = "2-1"  # its side, and its frames


class FusedZImage(FusedTransformer):
    """Its prompts are what `refine` returns."""

    def refine(self, prompt_embeds: Tensor) -> Tensor:
        """The layers that see only the text, and so need not run at each step."""
        net = self._network
        text = self._text([_padded(net.cap_embedder(prompt_embeds), net.cap_pad_token)])
        return self._blocks(net.context_refiner, text, torch.empty(1, 0), len(text.x))

    def _forward(
        self,
        patches: Tensor,
        time: Tensor,
        prompts: Sequence[Tensor],
        grids: Sequence[Sequence[int]],
    ) -> Tensor:
        net, (passes, tokens, _) = self._network, patches.shape
        temb = net.t_embedder(time * net.t_scale)
        images = [_padded(each, net.x_pad_token) for each in net.all_x_embedder[PATCH](patches)]
        # Positions are (place in the text, row, column). An image comes after its text.
        grid = torch.cartesian_prod(*map(torch.arange, grids[0]))
        grids_after = (F.pad(grid, (1, 0), value=len(prompt) + 1) for prompt in prompts)
        image = self._stream(images, [_padded(each, grid.new_zeros(3)) for each in grids_after])
        self._blocks(net.noise_refiner, image, temb, len(image.x))
        both = Stream(*map(torch.cat, zip(image, self._text(prompts), strict=True)))
        x = self._blocks(net.layers, both, temb, len(image.x))
        return net.all_final_layer[PATCH](x.unflatten(0, (passes, -1))[:, :tokens], c=temb)

    def _text(self, prompts: Sequence[Tensor]) -> Stream:
        places = [F.pad(torch.arange(len(prompt))[:, None] + 1, (0, 2)) for prompt in prompts]
        return self._stream([*prompts], places)

    def _stream(self, tokens: list[Tensor], positions: list[Tensor]) -> Stream:
        rope = self._network.rope_embedder(torch.cat(positions))
        return Stream(torch.cat(tokens), owners([*map(len, tokens)]), rope)

    def _blocks(self, blocks: Sequence[Any], stream: Stream, temb: Tensor, wanted: int) -> Tensor:
        """Works in place. Returns the first `wanted` rows."""
        ops, (x, owner, rope), layout = self._ops, stream, Layout(stream.owners)
        for block in blocks:
            a, mlp, eps = block.attention, block.feed_forward, block.ffn_norm1.eps
            norms = block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2
            gains = torch.stack([norm.weight for norm in norms]).repeat(len(temb), 1, 1)
            if block.modulation:  # a scale, then a gate, for each of the two layers
                modulation = block.adaLN_modulation(temb).view_as(gains)
                gains[:, ::2] *= 1 + modulation[:, ::2]
                gains[:, 1::2] *= modulation[:, 1::2].tanh()
            normed = ops.rms_norm(x, eps, owner, gains[:, 0])
            qkv = project(normed, (a.to_q, a.to_k, a.to_v), (a.norm_q, a.norm_k), rope)
            (mixed,) = ops.attend([qkv], layout)
            if block is blocks[-1]:
                x, mixed = x[:wanted], mixed[:wanted]
            ops.add_normed(a.to_out[0](mixed), eps, owner, gains[:, 1], x)
            normed = ops.rms_norm(x, eps, owner, gains[:, 2])
            change = mlp.w2(ops.gated(mlp.w1(normed), mlp.w3(normed)))
            ops.add_normed(change, eps, owner, gains[:, 3], x)
        return x[:wanted]


def _padded(tokens: Tensor, pad_token: Tensor) -> Tensor:
    """These pad tokens are learned and attended to, so they are part of the model."""
    return torch.cat([tokens, pad_token.expand(-len(tokens) % SEQ_MULTI_OF, tokens.shape[1])])
