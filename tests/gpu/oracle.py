"""What transformers and diffusers give, on any device and in any precision."""

import torch


def logprobs(model, prompt, tokens):
    """[tokens, vocabulary], each given the ones before it."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits
    return logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).cpu()


def paint(pipeline, prompt, side, seed, steps, **options):
    """The image, or with `output_type="latent"` its latents, from the float32 noise of `seed`."""
    factor, flux = pipeline.vae_scale_factor, hasattr(pipeline, "_pack_latents")
    config = pipeline.vae.config
    shape = 1, config.get("z_dim") or config.latent_channels, side // factor, side // factor
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    noise = pipeline._pack_latents(noise, *shape) if flux else noise
    images = pipeline(
        prompt,
        width=side,
        height=side,
        num_inference_steps=steps,
        latents=noise.to(pipeline.transformer.dtype),
        max_sequence_length=256,
        **options,
    ).images
    if flux and options.get("output_type") == "latent":
        images = pipeline._unpack_latents(images, side, side, factor)
    return images[0]
