"""Stage 3: a joint-attention DiT, by flow matching."""

from functools import cache
from pathlib import Path

import torch
from diffusers import AutoencoderKL, SD3Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedTokenizerFast

from latentgate_models.training.captions import describe
from latentgate_models.training.clip import WIDTH, Clip
from latentgate_models.training.data import Fashion
from latentgate_models.training.loop import fit

BATCH = 96
CAPTION_DROPOUT = 0.12
TINTS = 2  # encoded copies of each image
# Without T5, StableDiffusion3Pipeline appends 256 zero tokens unless told not to. A few small
# batches have them too, so that the checkpoint works either way.
PADDED_EVERY, PADDED_BATCH, PADDING = 24, 12, 256


def train_dit(
    data: Fashion,
    tokenizer: PreTrainedTokenizerFast,
    clip: Clip,
    vae: AutoencoderKL,
    steps: int,
    file: Path,
) -> SD3Transformer2DModel:
    dit = SD3Transformer2DModel(
        sample_size=8,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=4,
        num_attention_heads=4,
        attention_head_dim=32,
        caption_projection_dim=128,
        joint_attention_dim=2 * WIDTH,  # one text tower fills both of SD3's CLIP slots
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=4,
    )
    for name, weight in dit.named_parameters():
        if "norm" in name or name.startswith("proj_out"):  # adaLN-Zero: blocks start as identities
            nn.init.zeros_(weight)
    # Without these instructions bf16 is emulated, and far slower than fp32.
    bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    @cache  # a finished stage never asks for them
    def encoded() -> list[Tensor]:
        torch.manual_seed(0)
        parts = []
        for rows in torch.arange(len(data)).repeat(TINTS).split(64):
            batch = data.tinted(rows)
            latents = vae.encode(batch.pixels).latent_dist.mean  # [batch, 4, 8, 8]
            latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
            parts.append((latents.contiguous(), batch.colours, batch.garments))
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def losses(step: int) -> dict[str, Tensor]:
        columns = encoded()
        torch.manual_seed(step)
        size, padding = (BATCH, 0) if step % PADDED_EVERY else (PADDED_BATCH, PADDING)
        rows = torch.randint(len(columns[0]), (size,))
        clean, colours, garments = (column[rows] for column in columns)
        ids = describe(tokenizer, colours, garments, CAPTION_DROPOUT).ids
        text = clip.text(ids, output_hidden_states=True)
        context = F.pad(text.hidden_states[-2].tile(2), (0, 0, 0, padding))  # [batch, tokens, 128]
        t = (torch.randn(size) + 0.3).sigmoid()  # logit-normal, leaning to where shapes are settled
        noise = torch.randn_like(clean)
        noisy = clean.lerp(noise, t[:, None, None, None])
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            velocity = dit(noisy, context, text.text_embeds.tile(2), 1000 * t).sample
        return {"flow": F.mse_loss(velocity.float(), noise - clean) * (size / BATCH) ** 0.5}

    fit(dit, losses, steps=steps, rate=1.5e-3, file=file)
    return dit
