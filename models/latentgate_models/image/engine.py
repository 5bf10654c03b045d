"""The image engine. Images of one size share each model evaluation, whatever else differs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from latentgate_models.contract import Event, Failed, Job, ModelInfo
from latentgate_models.contract.image import Picture, Preview
from latentgate_models.image import batch
from latentgate_models.image.batch import Row
from latentgate_models.image.families import Family
from latentgate_models.image.io import files
from latentgate_models.image.io.async_output import AsyncDecoder, Events
from latentgate_models.image.io.processor import InputProcessor, PreparedRequest, event_key
from latentgate_models.image.lora.adapters import Adapters
from latentgate_models.image.sampling.clip_guidance import ClipGuidance
from latentgate_models.image.sampling.samplers import SAMPLERS
from latentgate_models.image.scheduler import RowId, Scheduler

# The batch's limits. Past about a megapixel a larger batch costs memory and gains no speed.
MAX_ROWS = 32
MAX_ROW_PIXELS = 2 * 1024 * 1024
MIN_SHARE = 1 / 8  # of the batch, for a tenant beside one that wants less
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
        clip_guidance: ClipGuidance | None = None,
        adapters: Adapters | None = None,
        step_cache: float = 0,
        pixels: int = MAX_ROW_PIXELS,
        async_decoder: AsyncDecoder | None = None,
    ) -> None:
        """`pixels` are denoised at once. With no `async_decoder`, a step decodes its own images."""
        self._pixels, self._async_decoder = pixels, async_decoder
        self.family, self._clip_guidance, self._step_cache = family, clip_guidance, step_cache
        self._adapters = adapters = adapters or Adapters()
        self._processor = InputProcessor(family, clip_guidance, adapters)
        at_once = pixels // math.prod(family.sizes.native)
        self.info = ModelInfo("image", min(max(at_once, 1), MAX_ROWS), adapters=adapters.names)
        self._requests: dict[str, PreparedRequest] = {}
        full = min(pixels, MAX_ROWS * math.prod(family.sizes.native))
        self._scheduler = Scheduler(MAX_ROWS, pixels, math.ceil(MIN_SHARE * full))
        self._rows: dict[RowId, Row] = {}  # those that have started, running or pre-empted

    @torch.inference_mode()
    def prepare(self, job: Job, log: Sequence[Event]) -> PreparedRequest:
        return self._processor.process(job, log)

    def add(self, prepared: PreparedRequest) -> None:
        self._requests[prepared.job.id] = prepared
        indexes = (i for i in range(prepared.request.n) if (Picture, i) not in prepared.logged)
        self._scheduler.add(prepared.job, indexes, prepared.pixels)

    def cancel(self, job_id: str) -> None:
        if self._requests.pop(job_id, None):
            self._scheduler.cancel(job_id)
            self._rows = {key: row for key, row in self._rows.items() if key[0] != job_id}

    def room(self) -> int:
        room = self.info.capacity - len(self._requests)
        if self._async_decoder:  # on a GPU, jobs below the native size leave room for more
            pending = self._scheduler.pending_pixels
            native = math.prod(self.family.sizes.native)
            fitting = (self._pixels - pending) // native if pending else 1
            room = max(room, min(fitting, MAX_ROWS - len(self._requests)))
        return max(room, 0)

    def backlogged(self) -> set[str]:
        return self._scheduler.backlogged()

    @torch.inference_mode()
    def step(self) -> list[tuple[str, Event]]:
        groups = defaultdict(list)
        for row in map(self._row, self._scheduler.schedule()):
            prepared = row.prepared
            shapes = prepared.settings.size, self.family.batch_key(prepared.condition)
            groups[shapes, prepared.lora].append(row)
        events = []
        decoded = self._async_decoder.collect(wait=not groups) if self._async_decoder else ()
        for prepared, event in chain(*map(self._advance, groups.values()), decoded):
            if (
                self._requests.get(prepared.job.id) is prepared
                and event_key(event) not in prepared.logged
            ):
                events.append((prepared.job.id, event))
                if isinstance(event, Failed):
                    self.cancel(prepared.job.id)
        for key in [key for key, row in self._rows.items() if row.state.step == row.state.steps]:
            del self._rows[key]
            self._scheduler.finish(*key)
        return events + self._finish_jobs()

    def _row(self, key: RowId) -> Row:
        if key not in self._rows:
            job_id, index = key
            prepared = self._requests[job_id]
            self._rows[key] = Row.start(self.family, prepared, index, self._step_cache)
        return self._rows[key]

    def _advance(self, rows: list[Row]) -> Events:
        self._adapters.denoisers.select(rows[0].prepared.lora)
        predictions = batch.denoise(self.family, self._clip_guidance, rows)
        finite = _finite(torch.stack([prediction.denoised for prediction in predictions]))
        finished, previewed = [], {}
        for row, prediction, is_finite in zip(rows, predictions, finite, strict=True):
            if not is_finite:
                yield row.prepared, NOT_FINITE
                continue
            before = row.progress
            row.state = SAMPLERS[row.prepared.settings.sampler](row.state, prediction)
            if row.prepared.request.progress and row.progress != before:
                yield row.prepared, row.progress
            if row.previews < row.previews_due:
                previewed[row] = prediction.denoised
            if row.state.step == row.state.steps:
                finished.append(row)
        if previewed:
            yield from self._preview(previewed)
        at_once = max(MAX_DECODE_PIXELS // math.prod(rows[0].prepared.settings.size), 1)
        for start in range(0, len(finished), at_once):
            some = finished[start : start + at_once]
            if self._async_decoder:
                self._async_decoder.submit([row.prepared for row in some], self._decode(some))
            else:
                yield from self._decode(some)

    def _preview(self, denoised: dict[Row, Tensor]) -> Events:
        images = self.family.autoencoder.preview(torch.stack(list(denoised.values())))
        for row, pixels in zip(denoised, images, strict=True):
            request, size = row.prepared.request, (pixels.shape[2], pixels.shape[1])
            data = files.write(pixels, request.output_format, request.output_compression)
            for number in range(row.previews, row.previews_due):
                yield row.prepared, Preview(row.index, number, size, data)
            row.previews = row.previews_due

    def _decode(self, rows: list[Row]) -> Events:
        images = self.family.autoencoder.decode(torch.stack([row.state.x for row in rows]))
        for row, pixels, is_finite in zip(rows, images, _finite(images), strict=True):
            yield row.prepared, row.prepared.picture(row.index, pixels) if is_finite else NOT_FINITE

    def _finish_jobs(self) -> list[tuple[str, Event]]:
        """Ends the jobs that have no image left to draw."""
        decoding = self._async_decoder.requests() if self._async_decoder else []
        busy = {prepared.job.id for prepared in decoding}
        ended = [
            each for each in self._requests if each not in self._scheduler and each not in busy
        ]
        return [(job_id, self._requests.pop(job_id).done()) for job_id in ended]


def _finite(images: Tensor) -> list[bool]:
    return images.flatten(1).isfinite().all(1).tolist()
