"""One look at the network for many images, each at its own level with its own guidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from latentgate_models.image import lora
from latentgate_models.image.denoiser import Estimate
from latentgate_models.image.families import Family
from latentgate_models.image.guidance import ClipGuide, steer
from latentgate_models.image.noise import first_noise
from latentgate_models.image.orders import Order
from latentgate_models.image.reuse import Reuse
from latentgate_models.image.samplers import Walk


@dataclass(eq=False)
class Row:
    """One image being drawn."""

    order: Order
    index: int
    walk: Walk
    reuse: Reuse | None = None
    previews: int = 0  # made so far

    @property
    def previews_due(self) -> int:
        wanted = self.order.request.partial_images
        return min(self.walk.step * (wanted + 1) // self.walk.steps, wanted)

    @classmethod
    def start(cls, family: Family, order: Order, index: int, step_cache: float = 0) -> Self:
        seed, path, settings = order.seed(index), order.path, order.settings
        noise = first_noise(seed, family.codec.shape(settings.size)).to(family.device)
        x = path.spread * noise
        if order.edit is not None:
            noised = Estimate(order.edit.latents, noise).at(path.levels[0])
            if len(path.levels) <= settings.num_inference_steps:
                x = noised
            elif order.edit.free is not None:  # at full strength no trace of the old area is left
                x = x.where(order.edit.free, noised)
        return cls(order, index, Walk(x, path, seed), Reuse(step_cache) if step_cache else None)


def estimate(family: Family, guide: ClipGuide | None, rows: Sequence[Row]) -> list[Estimate]:
    """The guided estimate for each of `rows`, which have one size and one adapter."""
    kind = family.schedule.prediction
    estimates = [
        Estimate.of(kind, output, row.walk.x, row.walk.level)
        for row, output in zip(rows, _outputs(family, rows), strict=True)
    ]
    targets = {i: row.order.target for i, row in enumerate(rows) if row.order.target is not None}
    if guide and targets:
        clean = torch.stack([estimates[i].clean for i in targets])
        gradients = guide.gradients(clean, torch.stack(list(targets.values())))
        for i, gradient in zip(targets, gradients, strict=True):
            scale = rows[i].order.request.clip_guidance_scale
            estimates[i] = steer(estimates[i], scale * gradient, rows[i].walk.level)
    return [
        row.order.edit.hold(each, row.walk.x, row.walk.level) if row.order.edit else each
        for row, each in zip(rows, estimates, strict=True)
    ]


def _outputs(family: Family, rows: Sequence[Row]) -> list[Tensor]:
    """The network is asked only about the rows whose last output no longer holds."""
    kept = {row: row.reuse.output for row in rows if row.reuse and row.reuse.holds(row.walk)}
    if asking := [row for row in rows if row not in kept]:
        for row, output in zip(asking, _predict(family, asking), strict=True):
            kept[row] = output
            if row.reuse:
                row.reuse.note(row.walk, output)
    return [cast(Tensor, kept[row]) for row in rows]


def _predict(family: Family, rows: Sequence[Row]) -> Tensor:
    """[rows, channels, height, width], after classifier-free guidance. Its passes share a batch."""
    twice = [i for i, row in enumerate(rows) if row.order.contrast is not None]
    passes = [*rows, *(rows[i] for i in twice)]
    conditions = [row.order.condition for row in rows]
    conditions += [row.order.contrast for row in rows if row.order.contrast is not None]
    x = torch.stack([row.walk.x for row in passes])
    time = x.new_tensor([row.walk.level.time for row in passes])
    scale = x.new_tensor([row.order.settings.guidance_scale for row in passes])
    condition = tuple(map(torch.cat, zip(*conditions, strict=True)))
    with lora.using(rows[0].order.adapter):
        outputs = family.predict(x.to(family.dtype), time, condition, scale).float()
    prompted, contrasted = outputs[: len(rows)], outputs[len(rows) :]
    if twice:
        prompted[twice] = contrasted.lerp(prompted[twice], scale[len(rows) :, None, None, None])
    return prompted
