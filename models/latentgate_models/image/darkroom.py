"""Decodes and encodes finished images on a thread of its own, while denoising goes on."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from latentgate_models.contract import Event
from latentgate_models.image.orders import Order

Events = Iterator[tuple[Order, Event]]

BACKLOG = 8  # batches; beyond this, denoising waits


class Darkroom:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "darkroom")
        self._work: deque[tuple[list[Order], Future[list[tuple[Order, Event]]]]] = deque()

    def develop(self, orders: list[Order], pictures: Events) -> None:
        """`pictures` is a generator that has not started."""
        self._work.append((orders, self._thread.submit(_run, pictures)))

    def orders(self) -> list[Order]:
        return [order for orders, _ in self._work for order in orders]

    def collect(self, wait: bool) -> Events:
        """What is ready; with `wait`, at least one batch."""
        while self._work and (wait or self._work[0][1].done() or len(self._work) > BACKLOG):
            yield from self._work.popleft()[1].result()
            wait = False


@torch.inference_mode()  # which holds for one thread only
def _run(pictures: Events) -> list[tuple[Order, Event]]:
    return list(pictures)
