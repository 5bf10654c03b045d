"""Runs the three stages and saves them in the layout of `StableDiffusion3Pipeline`."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, StableDiffusion3Pipeline

from latentgate_models.training.captions import build_tokenizer
from latentgate_models.training.clip import train_clip
from latentgate_models.training.data import Fashion
from latentgate_models.training.dit import train_dit
from latentgate_models.training.vae import train_vae

DEFAULTS = {"num_inference_steps": 20, "guidance_scale": 3.0, "max_sequence_length": 0}


@dataclass(frozen=True)
class Steps:
    clip: int = 2000
    vae: int = 6000
    dit: int = 10000


def train_demo(out: Path, work: Path, data: Path, steps: Steps | None = None) -> None:
    """Train on the Fashion-MNIST files in `data`. A run that was cut short resumes from `work`."""
    steps = steps or Steps()
    fashion, tokenizer = Fashion(data), build_tokenizer()
    work.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    clip = train_clip(fashion, tokenizer, steps.clip, work / "clip.pt")
    torch.manual_seed(0)
    vae = train_vae(fashion, clip, steps.vae, work / "vae.pt")
    torch.manual_seed(0)
    dit = train_dit(fashion, tokenizer, clip, vae, steps.dit, work / "dit.pt")

    # The towers stay in fp32: transformers would compute in their stored type, unlike diffusers.
    StableDiffusion3Pipeline(
        transformer=dit.half(),
        vae=vae.half().to(memory_format=torch.contiguous_format),
        scheduler=FlowMatchEulerDiscreteScheduler(),
        text_encoder=clip.text,
        text_encoder_2=clip.text,
        text_encoder_3=None,
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        tokenizer_3=None,
    ).save_pretrained(out)
    clip.vision.save_pretrained(out / "image_tower")
    (out / "generation_config.json").write_text(json.dumps(DEFAULTS, indent=2) + "\n")
