"""Stage 1: text and image towers, by contrastive loss."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
    PreTrainedTokenizerFast,
)

from latentgate_models.training.captions import LENGTH, UNSAID, describe
from latentgate_models.training.data import SIZE, Fashion
from latentgate_models.training.loop import fit

WIDTH = 64
BATCH = 96
TEMPERATURE = 0.07


class Clip(nn.Module):
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__()
        shared = {
            "hidden_size": WIDTH,
            "intermediate_size": 2 * WIDTH,
            "projection_dim": WIDTH,
            "num_attention_heads": 2,
        }
        text = CLIPTextConfig(
            vocab_size=len(tokenizer),
            max_position_embeddings=LENGTH,
            num_hidden_layers=2,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            **shared,
        )
        vision = CLIPVisionConfig(image_size=SIZE, patch_size=4, num_hidden_layers=3, **shared)
        self.text = CLIPTextModelWithProjection(text)
        self.vision = CLIPVisionModelWithProjection(vision)
        # At the library's scale, made for long runs, a patch's content drowns out its position.
        nn.init.normal_(self.vision.vision_model.embeddings.position_embedding.weight, std=0.1)


def train_clip(data: Fashion, tokenizer: PreTrainedTokenizerFast, steps: int, file: Path) -> Clip:
    clip = Clip(tokenizer)

    def losses(step: int) -> dict[str, Tensor]:
        batch = data.sample(BATCH)
        captions = describe(tokenizer, batch.colours, batch.garments)
        # Guidance shows the tower unfinished pictures, so it must not lean on clean ones.
        noise = torch.randn_like(batch.pixels) * torch.rand(BATCH, 1, 1, 1) * 0.2
        images = F.normalize(clip.vision(batch.pixels + noise).image_embeds)  # [batch, width]
        texts = F.normalize(clip.text(captions.ids).text_embeds)  # [batch, width]
        logits = images @ texts.T / TEMPERATURE  # [images, captions]
        # With so few classes, a caption is true of several pictures in a batch.
        true = _agree(batch.colours, captions.colours) & _agree(batch.garments, captions.garments)
        return {
            "image to text": F.cross_entropy(logits, true / true.sum(1, keepdim=True)) / 2,
            "text to image": F.cross_entropy(logits.T, (true / true.sum(0)).T) / 2,
        }

    fit(clip, losses, steps=steps, rate=2e-3, file=file)
    return clip


def _agree(shown: Tensor, said: Tensor) -> Tensor:
    return (shown[:, None] == said) | (said == UNSAID)  # [images, captions]
