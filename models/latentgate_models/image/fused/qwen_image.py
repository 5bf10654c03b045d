"""Qwen-Image's transformer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.image.fused.base import FusedTransformer, Stream, owners, project
from latentgate_models.ops.cpu.ragged import Layout


class FusedQwenImage(FusedTransformer):
    def _forward(
        self,
        patches: Tensor,
        time: Tensor,
        prompts: Sequence[Tensor],
        grids: Sequence[Sequence[int]],
    ) -> Tensor:
        net, (passes, tokens, _), lengths = self._network, patches.shape, [*map(len, prompts)]
        shapes, drawn = [[(1, *grid) for grid in grids]], math.prod(grids[0])
        image_rope, text_rope = net.pos_embed(shapes, patches.device, max(lengths))
        image = Stream(
            net.img_in(patches.flatten(0, 1)),
            owners([tokens] * passes),
            image_rope.repeat(passes, 1),
        )
        text = Stream(
            net.txt_in(net.txt_norm(torch.cat([*prompts]))),
            owners(lengths),
            torch.cat([text_rope[:length] for length in lengths]),
        )
        layout = Layout(image.owners, text.owners)
        temb = net.time_text_embed(F.pad(time, (0, 1)), patches)  # the last row is for t = 0
        if net.config.zero_cond_t:  # references are told that they hold no noise
            image.owners.view(passes, tokens)[:, drawn:] = passes
        for block in net.transformer_blocks:
            self._block(block, (image, text), layout, temb, block is net.transformer_blocks[-1])
        x = image.x.unflatten(0, (passes, tokens))[:, :drawn]
        return net.proj_out(net.norm_out(x, temb[:passes]))

    def _block(
        self, block: Any, streams: Sequence[Stream], layout: Layout, temb: Tensor, last: bool
    ) -> None:
        ops, a, eps = self._ops, block.attn, block.img_norm1.eps
        # Each is a shift, a scale and a gate for the attention, then for the MLP.
        modulations = [layer(temb).chunk(6, 1) for layer in (block.img_mod, block.txt_mod)]
        linears = (a.to_q, a.to_k, a.to_v), (a.add_q_proj, a.add_k_proj, a.add_v_proj)
        norms = (a.norm_q, a.norm_k), (a.norm_added_q, a.norm_added_k)
        projections = []
        for i, (x, owner, rope) in enumerate(streams):
            shift, scale = modulations[i][:2]
            normed = ops.layer_norm(x, eps, owner, 1 + scale, shift)
            projections.append(project(normed, linears[i], norms[i], rope))
        mixed = ops.attend(projections, layout)
        layers = (a.to_out[0], block.img_mlp.net), (a.to_add_out, block.txt_mlp.net)
        for i, (x, owner, _) in enumerate(streams[:1] if last else streams):
            (out, mlp), (gate, shift, scale, mlp_gate) = layers[i], modulations[i][2:]
            ops.add(out(mixed[i]), owner, gate, x)
            inner = mlp[0].proj(ops.layer_norm(x, eps, owner, 1 + scale, shift))
            ops.gelu(inner)
            ops.add(mlp[2](inner), owner, mlp_gate, x)
