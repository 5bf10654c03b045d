"""Turns finished latents into image files on a thread of its own, while denoising goes on."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from latentgate_models.contract import Event
from latentgate_models.image.io.processor import PreparedRequest

Events = Iterator[tuple[PreparedRequest, Event]]

BACKLOG = 8  # batches; beyond this, denoising waits


class AsyncDecoder:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "vae-decode")
        self._work: deque[
            tuple[list[PreparedRequest], Future[list[tuple[PreparedRequest, Event]]]]
        ] = deque()

    def submit(self, requests: list[PreparedRequest], pictures: Events) -> None:
        """`pictures` is a generator that has not started."""
        self._work.append((requests, self._thread.submit(_run, pictures)))

    def requests(self) -> list[PreparedRequest]:
        return [prepared for requests, _ in self._work for prepared in requests]

    def collect(self, wait: bool) -> Events:
        """What is ready; with `wait`, at least one batch."""
        while self._work and (wait or self._work[0][1].done() or len(self._work) > BACKLOG):
            yield from self._work.popleft()[1].result()
            wait = False


@torch.inference_mode()  # which holds for one thread only
def _run(pictures: Events) -> list[tuple[PreparedRequest, Event]]:
    return list(pictures)
