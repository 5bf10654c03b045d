"""Stage 2: a VAE from 32x32x3 pixels to 8x8x4 latents."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from latentgate_models.training.clip import Clip
from latentgate_models.training.data import SIZE, Fashion
from latentgate_models.training.loop import fit

BATCH = 24
KL, PERCEPTUAL, ADVERSARIAL = 2e-5, 0.1, 0.01  # weights beside the reconstruction's
ADVERSARIAL_FROM = 0.6  # share of the steps; against blurs the critic would win at once


def train_vae(data: Fashion, clip: Clip, steps: int, file: Path) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 64),
        latent_channels=4,
        norm_num_groups=4,
        sample_size=SIZE,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    critic = nn.Sequential(  # scores overlapping patches: [batch, 1, 8, 8]
        *(nn.Conv2d(3, 16, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
        nn.Conv2d(32, 1, 3, 1, 1),
    )

    def features(pixels: Tensor) -> Tensor:
        maps = clip.vision(pixels, output_hidden_states=True).hidden_states[1:]
        return F.normalize(torch.stack(maps), dim=-1)  # [layers, batch, patches, width]

    def losses(step: int) -> dict[str, Tensor]:
        real = data.sample(BATCH).pixels.contiguous(memory_format=torch.channels_last)
        posterior = vae.encode(real).latent_dist
        fake = vae.decode(posterior.sample()).sample
        few = BATCH // 3  # the tower costs as much as the VAE, so it sees part of the batch
        distance = (features(fake[:few]) - features(real[:few])).square().sum(-1).mean()
        terms = {
            "reconstruction": F.l1_loss(fake, real),
            "kl": KL * posterior.kl().mean(),
            "perceptual": PERCEPTUAL * distance,
        }
        if step >= ADVERSARIAL_FROM * steps:
            # Each player's loss holds the other still, so one backward pass trains both.
            still = {name: weight.detach() for name, weight in critic.named_parameters()}
            fooled = functional_call(critic, still, fake)
            hinge = F.relu(1 - critic(real)) + F.relu(1 + critic(fake.detach()))
            terms["adversarial"] = -ADVERSARIAL * fooled.mean()
            terms["critic"] = ADVERSARIAL * hinge.mean()
        return terms

    both = nn.ModuleDict({"vae": vae, "critic": critic})
    both.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fit(both, losses, steps=steps, rate=1.5e-3, file=file)
    torch.manual_seed(0)
    latents = vae.encode(data.sample(512).pixels).latent_dist.mean
    vae.register_to_config(
        shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item()
    )
    return vae
