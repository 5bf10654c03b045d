"""One model evaluation for many images, each at its own noise level with its own guidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from latentgate_models.contract.image import Progress
from latentgate_models.image.families import Family
from latentgate_models.image.io.processor import PreparedRequest
from latentgate_models.image.sampling.clip_guidance import ClipGuidance, apply_guidance
from latentgate_models.image.sampling.noise import draw_noise, seeded
from latentgate_models.image.sampling.prediction import Prediction
from latentgate_models.image.sampling.samplers import SamplerState
from latentgate_models.image.sampling.step_cache import StepCache


@dataclass(eq=False)
class Row:
    """One image being denoised."""

    prepared: PreparedRequest
    index: int
    state: SamplerState
    cache: StepCache | None = None
    previews: int = 0  # made so far

    @property
    def progress(self) -> Progress:
        steps = self.state.steps - self.state.timesteps.extra
        return Progress(self.index, self.state.step * steps // self.state.steps, steps)

    @property
    def previews_due(self) -> int:
        wanted = self.prepared.request.partial_images
        return min(self.state.step * (wanted + 1) // self.state.steps, wanted)

    @classmethod
    def start(
        cls, family: Family, prepared: PreparedRequest, index: int, step_cache: float = 0
    ) -> Self:
        generator, timesteps, edit = seeded(prepared.seed(index)), prepared.timesteps, prepared.edit
        shape = family.autoencoder.shape(prepared.settings.size)
        noise = draw_noise(generator, shape).to(family.device)
        x = timesteps.init_noise_sigma * noise
        if edit is not None:
            noised = Prediction(edit.latents, noise).at(timesteps.levels[0])
            if timesteps.skipped:
                x = noised
            elif edit.latent_mask is not None:  # at full strength no trace of the old area is left
                x = x.where(edit.latent_mask, noised)
        return cls(
            prepared,
            index,
            SamplerState(x, timesteps, generator),
            StepCache(step_cache) if step_cache else None,
        )


def denoise(
    family: Family, clip_guidance: ClipGuidance | None, rows: Sequence[Row]
) -> list[Prediction]:
    """The guided prediction for each of `rows`, which have one size and batch key."""
    prediction_type = family.schedule.prediction_type
    predictions = [
        Prediction.of(prediction_type, output, row.state.x, row.state.level)
        for row, output in zip(rows, _outputs(family, rows), strict=True)
    ]
    targets = {
        i: row.prepared.target for i, row in enumerate(rows) if row.prepared.target is not None
    }
    if clip_guidance and targets:
        denoised = torch.stack([predictions[i].denoised for i in targets])
        gradients = clip_guidance.gradients(denoised, torch.stack(list(targets.values())))
        for i, gradient in zip(targets, gradients, strict=True):
            scale = rows[i].prepared.request.clip_guidance_scale
            predictions[i] = apply_guidance(predictions[i], scale * gradient, rows[i].state.level)
    return [
        row.prepared.edit.apply_mask(each, row.state.x, row.state.level)
        if row.prepared.edit
        else each
        for row, each in zip(rows, predictions, strict=True)
    ]


def _outputs(family: Family, rows: Sequence[Row]) -> list[Tensor]:
    """The model is evaluated only for the rows that miss the step cache."""
    kept = {row: row.cache.output for row in rows if row.cache and row.cache.is_valid(row.state)}
    if missed := [row for row in rows if row not in kept]:
        for row, output in zip(missed, _predict(family, missed), strict=True):
            kept[row] = output
            if row.cache:
                row.cache.update(row.state, output)
    return [cast(Tensor, kept[row]) for row in rows]


def _predict(family: Family, rows: Sequence[Row]) -> Tensor:
    """[rows, channels, height, width], after classifier-free guidance. Its passes share a batch."""
    guided = [i for i, row in enumerate(rows) if row.prepared.uncond is not None]
    passes = [*rows, *(rows[i] for i in guided)]
    conditions = [row.prepared.condition for row in rows]
    conditions += [row.prepared.uncond for row in rows if row.prepared.uncond is not None]
    x = torch.stack([row.state.x for row in passes])
    timestep = x.new_tensor([row.state.level.timestep for row in passes])
    scale = x.new_tensor([row.prepared.settings.guidance_scale for row in passes])
    condition = family.join(conditions)
    outputs = family.predict(x.to(family.dtype), timestep, condition, scale).float()
    cond, uncond = outputs[: len(rows)], outputs[len(rows) :]
    if guided:
        cond[guided] = family.guide(cond[guided], uncond, scale[len(rows) :, None, None, None])
    return cond
