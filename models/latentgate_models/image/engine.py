"""The image engine. Images of one size share each look at the network, whatever else differs."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentgate_models.contract import Event, Failed, Job, LoadError, ModelInfo, first_line
from latentgate_models.contract.image import Picture, Preview, Progress
from latentgate_models.image import batch, files, lora
from latentgate_models.image.batch import Row
from latentgate_models.image.darkroom import Darkroom, Events
from latentgate_models.image.families import Family, find_family
from latentgate_models.image.guidance import TOWER, ClipGuide
from latentgate_models.image.native.linears import pack_linears
from latentgate_models.image.orders import Clerk, Order, identity
from latentgate_models.image.parts import Parts
from latentgate_models.image.samplers import SAMPLERS

# What is drawn at once. Past about a megapixel a larger batch costs memory and gains no speed.
MAX_ROWS = 32
MAX_ROW_PIXELS = 2 * 1024 * 1024
MAX_DECODE_PIXELS = 256 * 256  # of a batch for the VAE, whose activations are at full resolution

NOT_FINITE = Failed(
    422,  # not a 5xx, which clients retry: the same seed would fail the same way
    "The image's values became infinite or NaN. Lower the guidance, or try another sampler.",
    code="non_finite_image",
)


class ImageEngine:
    def __init__(
        self,
        family: Family,
        guide: ClipGuide | None = None,
        adapters: Sequence[str] = (),
        step_cache: float = 0,
        pixels: int = MAX_ROW_PIXELS,
        darkroom: Darkroom | None = None,
    ) -> None:
        """`pixels` are drawn at once. With no `darkroom`, a step finishes its own images."""
        self._pixels, self._darkroom = pixels, darkroom
        self.family, self._guide, self._step_cache = family, guide, step_cache
        self._clerk = Clerk(family, guide, adapters)
        at_once = pixels // math.prod(family.sizes.native)
        self.info = ModelInfo("image", min(max(at_once, 1), MAX_ROWS), adapters=tuple(adapters))
        self._orders: dict[str, Order] = {}
        self._waiting: deque[tuple[Order, int]] = deque()
        self._rows: list[Row] = []

    @torch.inference_mode()
    def prepare(self, job: Job, log: Sequence[Event]) -> Order:
        return self._clerk.take(job, log)

    def add(self, prepared: Order) -> None:
        self._orders[prepared.job.id] = prepared
        indexes = range(prepared.request.n)
        self._waiting += [(prepared, i) for i in indexes if (Picture, i) not in prepared.logged]

    def cancel(self, job_id: str) -> None:
        if order := self._orders.pop(job_id, None):
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not order)
            self._rows = [row for row in self._rows if row.order is not order]

    def room(self) -> int:
        room = self.info.capacity - len(self._orders)
        if self._darkroom:  # on a GPU, jobs below the native size leave room for more
            orders = [row.order for row in self._rows] + [order for order, _ in self._waiting]
            spare = self._pixels - sum(math.prod(order.settings.size) for order in orders)
            fitting = spare // math.prod(self.family.sizes.native) if orders else 1
            room = max(room, min(fitting, MAX_ROWS - len(self._orders)))
        return max(room, 0)

    @torch.inference_mode()
    def step(self) -> list[tuple[str, Event]]:
        self._admit()
        groups = defaultdict(list)
        for row in self._rows:
            groups[row.order.settings.size, row.order.adapter].append(row)
        events = []
        developed = self._darkroom.collect(wait=not groups) if self._darkroom else ()
        for order, event in chain(*map(self._advance, groups.values()), developed):
            if self._orders.get(order.job.id) is order and identity(event) not in order.logged:
                events.append((order.job.id, event))
                if isinstance(event, Failed):
                    self.cancel(order.job.id)
        self._rows = [row for row in self._rows if row.walk.step < row.walk.steps]
        return events + self._close()

    def _admit(self) -> None:
        pixels = sum(math.prod(row.order.settings.size) for row in self._rows)
        while self._waiting and len(self._rows) < MAX_ROWS:
            pixels += math.prod(self._waiting[0][0].settings.size)
            if self._rows and pixels > self._pixels:
                break
            self._rows.append(Row.start(self.family, *self._waiting.popleft(), self._step_cache))

    def _advance(self, rows: list[Row]) -> Events:
        estimates = batch.estimate(self.family, self._guide, rows)
        sound = _finite(torch.stack([estimate.clean for estimate in estimates]))
        finished, previewed = [], {}
        for row, estimate, is_sound in zip(rows, estimates, sound, strict=True):
            if not is_sound:
                yield row.order, NOT_FINITE
                continue
            before = row.walk.step
            row.walk = SAMPLERS[row.order.settings.sampler](row.walk, estimate)
            if row.order.request.progress and row.walk.step > before:
                yield row.order, Progress(row.index, row.walk.step, row.walk.steps)
            if row.previews < row.previews_due:
                previewed[row] = estimate.clean
            if row.walk.step == row.walk.steps:
                finished.append(row)
        if previewed:
            yield from self._preview(previewed)
        at_once = max(MAX_DECODE_PIXELS // math.prod(rows[0].order.settings.size), 1)
        for start in range(0, len(finished), at_once):
            some = finished[start : start + at_once]
            if self._darkroom:
                self._darkroom.develop([row.order for row in some], self._deliver(some))
            else:
                yield from self._deliver(some)

    def _preview(self, cleans: dict[Row, Tensor]) -> Events:
        images = self.family.codec.preview(torch.stack(list(cleans.values())))
        for row, pixels in zip(cleans, images, strict=True):
            request, size = row.order.request, (pixels.shape[2], pixels.shape[1])
            data = files.write(pixels, request.output_format, request.output_compression)
            for number in range(row.previews, row.previews_due):
                yield row.order, Preview(row.index, number, size, data)
            row.previews = row.previews_due

    def _deliver(self, rows: list[Row]) -> Events:
        images = self.family.codec.decode(torch.stack([row.walk.x for row in rows]))
        for row, pixels, is_sound in zip(rows, images, _finite(images), strict=True):
            yield row.order, row.order.picture(row.index, pixels) if is_sound else NOT_FINITE

    def _close(self) -> list[tuple[str, Event]]:
        """Ends the jobs that have no image left to draw."""
        busy = {row.order.job.id for row in self._rows} | {o.job.id for o, _ in self._waiting}
        busy |= {order.job.id for order in self._darkroom.orders()} if self._darkroom else set()
        ended = [job_id for job_id in self._orders if job_id not in busy]
        return [(job_id, self._orders.pop(job_id).done()) for job_id in ended]


def _finite(images: Tensor) -> list[bool]:
    return images.flatten(1).isfinite().all(1).tolist()


def check_image_configs(folder: Path, generation_config: Mapping[str, Any] = {}) -> None:
    """Refuses what can be refused before the weights are downloaded."""
    with _loading(folder):
        find_family(Parts(folder, generation_config=generation_config))


def load_image_engine(
    folder: Path,
    *,
    device: str = "cpu",
    loras: Mapping[str, Path] = {},
    step_cache: float = 0,
    share: float = 1.0,
    generation_config: Mapping[str, Any] = {},
) -> ImageEngine:
    """The engine for a diffusers-layout checkpoint, with the LoRA adapters named in `loras`.

    `share` is how much of a GPU's memory it may take. `generation_config` overrides the
    checkpoint's defaults.
    """
    with _loading(folder):
        parts = Parts(folder, device, bool(loras), generation_config)
        family = find_family(parts)(parts)
        for name, path in loras.items():
            lora.attach(name, path, parts.networks)
        guide = None
        if (folder / TOWER).is_dir():
            guide = ClipGuide(parts, family.readers[0], family.codec)
        if parts.native:
            for network in {family.network, *(reader.network for reader in family.readers)}:
                if isinstance(network, torch.nn.Module):
                    pack_linears(network)
        _try_out(family)
    if family.device.type != "cuda":
        return ImageEngine(family, guide, tuple(loras), step_cache)
    from latentgate_models.image import gpu

    gpu.quicken_vae(family)
    pixels = min(gpu.fitting_pixels(family, share), MAX_ROW_PIXELS)
    if not loras:  # their hooks choose in Python whether to act
        gpu.accelerate(family)
    return ImageEngine(family, guide, tuple(loras), step_cache, pixels, Darkroom())


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the libraries report a damaged checkpoint in many ways
        cause = first_line(error)
        raise LoadError(f"{folder} did not load: {type(error).__name__}: {cause}") from error


@torch.inference_mode()
def _try_out(family: Family) -> None:
    """Parts that do not fit each other should stop the start, not the first request."""
    if family.guidance == "none" and family.defaults.guidance_scale > 1:
        raise LoadError("generation config: this model takes no guidance_scale above 1")
    shape = family.codec.shape(family.sizes.smallest)
    x = torch.zeros(1, *shape, device=family.device, dtype=family.dtype)
    one = torch.ones(1, device=family.device)
    family.codec.decode(family.predict(x, one, family.unprompted(), one).float())
