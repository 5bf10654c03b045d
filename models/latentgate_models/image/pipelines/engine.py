"""The engine for a pipeline: one image a step, with tenants and jobs taking turns."""

import json
import threading
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from msgspec import to_builtins
from torch import Tensor

from latentgate_models.contract import Done, Event, Failed, Job, ModelInfo, first_line
from latentgate_models.contract.image import ImageRequest, Picture, Progress, format_size
from latentgate_models.image.engine import NOT_FINITE
from latentgate_models.image.io import files
from latentgate_models.image.io.processor import event_key, image_request
from latentgate_models.image.lora.adapters import Adapters, Selection
from latentgate_models.image.pipelines.arguments import Arguments, Call
from latentgate_models.image.pipelines.pipeline import Pipeline, Step
from latentgate_models.image.pipelines.stepped_call import SteppedCall
from latentgate_models.image.sampling.noise import image_seed
from latentgate_models.image.scheduler import RowId, Scheduler


@dataclass(frozen=True)
class PreparedCall:
    job: Job
    request: ImageRequest
    call: Call
    lora: Selection
    logged: frozenset[tuple[object, ...]]  # events that an earlier attempt wrote


class PipelineEngine:
    def __init__(self, pipeline: Pipeline, arguments: Arguments, adapters: Adapters) -> None:
        self.pipeline, self._arguments, self._adapters = pipeline, arguments, adapters
        self.info = ModelInfo("image", 1, adapters=adapters.names)
        self._requests: dict[str, PreparedCall] = {}
        self._scheduler = Scheduler(max_rows=1, max_pixels=1)  # every step counts the same
        self._calls: dict[RowId, SteppedCall[Step | Tensor | None]] = {}
        self._lock = threading.Lock()  # of the tokenizer

    def dry_run(self) -> None:
        """One step of an image. Only trying tells which sizes a pipeline takes."""
        for size in (32, 32), (256, 256), None:
            with suppress(Exception) if size else nullcontext():
                arguments = self._arguments.of(ImageRequest("a", size=size)).arguments
                with closing(SteppedCall(partial(self.pipeline.draw, arguments, 0))) as call:
                    call.advance()
                return

    def prepare(self, job: Job, log: Sequence[Event]) -> PreparedCall:
        request = image_request(job)
        with self._lock:
            call = self._arguments.of(request)
        lora = self._adapters.selection(job.model, request.lora)
        return PreparedCall(job, request, call, lora, frozenset(map(event_key, log)))

    def add(self, prepared: PreparedCall) -> None:
        self._requests[prepared.job.id] = prepared
        indexes = (i for i in range(prepared.request.n) if (Picture, i) not in prepared.logged)
        self._scheduler.add(prepared.job, indexes, pixels=1)

    def cancel(self, job_id: str) -> None:
        self._requests.pop(job_id, None)
        self._scheduler.cancel(job_id)
        for key in [key for key in self._calls if key[0] == job_id]:
            self._calls.pop(key).close()

    def room(self) -> int:
        return max(self.info.capacity - len(self._requests), 0)

    def backlogged(self) -> set[str]:
        return self._scheduler.backlogged()

    def step(self) -> list[tuple[str, Event]]:
        events: list[tuple[str, Event]] = []
        for job_id, index in self._scheduler.schedule():
            prepared = self._requests[job_id]
            event = self._advance(prepared, index)
            if event and event_key(event) not in prepared.logged:
                events.append((job_id, event))
            if isinstance(event, Failed):
                self.cancel(job_id)
        for job_id in [each for each in self._requests if each not in self._scheduler]:
            events.append((job_id, Done(self._requests.pop(job_id).call.prompt.input_tokens)))
        return events

    def _advance(self, prepared: PreparedCall, index: int) -> Event | None:
        if (key := (prepared.job.id, index)) not in self._calls:
            self._calls[key] = SteppedCall(partial(self._draw, prepared, index))
        self._adapters.encoders.select(prepared.lora)
        self._adapters.denoisers.select(prepared.lora)
        try:
            outcome = self._calls[key].advance()
        except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # the dry run passed, so the cause is in the request
            name = self.pipeline.kind.__name__
            return Failed(400, f"{name} cannot draw this: {first_line(error)}")
        if isinstance(outcome, Tensor):
            self._calls.pop(key).close()
            self._scheduler.finish(*key)
            return _picture(prepared, index, outcome)
        return Progress(index, *outcome) if outcome and prepared.request.progress else None

    def _draw(self, prepared: PreparedCall, index: int, pause: Any) -> Tensor:
        seed = image_seed(prepared.job.seed, index)
        return self.pipeline.draw(prepared.call.arguments, seed, pause)


def _picture(prepared: PreparedCall, index: int, pixels: Tensor) -> Picture | Failed:
    request, call, size = prepared.request, prepared.call, (pixels.shape[2], pixels.shape[1])
    if not pixels.isfinite().all():
        return NOT_FINITE
    if request.size not in (None, size):
        message = f"This model cannot make size {format_size(request.size or size)}."
        return Failed(400, f"{message} Set size to {format_size(size)}.", "size")
    seed = image_seed(prepared.job.seed, index)
    lora = {"lora": to_builtins(request.lora)} if request.lora else {}
    settings = json.dumps(call.settings | lora | {"model": prepared.job.model, "seed": seed})
    quality, embedded = request.output_compression, settings if request.embed_settings else None
    return Picture(
        index,
        seed,
        size,
        files.write(pixels, request.output_format, quality, embedded),
        truncated=call.prompt.cut,
        truncated_negative=call.negative_prompt.cut if call.negative_prompt else None,
        input_tokens=call.prompt.input_tokens,
    )
