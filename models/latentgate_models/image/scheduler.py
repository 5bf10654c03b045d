"""Chooses the images that each step denoises. It knows nothing of tensors.

Tenants get equal pixels over time, by start-time fair queueing, and a tenant's jobs take turns at
its share. An image that is left out of a step is pre-empted, and its engine keeps its state.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from latentgate_models.contract import Job
from latentgate_models.round_robin import round_robin

RowId = tuple[str, int]  # a job's id, and the index of one of its images


@dataclass
class _Entry:
    tenant: str
    pixels: int  # of each image
    indexes: list[int]  # of those that are not finished
    running: bool = False  # it had a row in the last step


class Scheduler:
    def __init__(self, max_rows: int, max_pixels: int, min_share: int = 1) -> None:
        """A step takes as long as its rows do, so a tenant that leaves rows free gives them to
        nobody: each gets as many pixels as the one that wants the fewest, or `min_share`."""
        self._max_rows, self._max_pixels, self._min_share = max_rows, max_pixels, min_share
        self._jobs: dict[str, _Entry] = {}  # those that have waited the longest come first
        self._ahead: dict[str, int] = {}  # pixels that a tenant has had beyond its share

    def add(self, job: Job, indexes: Iterable[int], pixels: int) -> None:
        if pending := list(indexes):
            self._jobs[job.id] = _Entry(job.tenant, pixels, pending)

    def finish(self, job_id: str, index: int) -> None:
        if entry := self._jobs.get(job_id):
            entry.indexes.remove(index)
            if not entry.indexes:
                self.cancel(job_id)

    def cancel(self, job_id: str) -> None:
        self._jobs.pop(job_id, None)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._jobs

    @property
    def pending_pixels(self) -> int:
        return sum(entry.pixels * len(entry.indexes) for entry in self._jobs.values())

    def backlogged(self) -> set[str]:
        return {entry.tenant for entry in self._jobs.values() if not entry.running}

    def schedule(self) -> list[RowId]:
        queue, reached = self._queue()
        served = defaultdict(int, self._ahead)
        chosen: list[RowId] = []
        pixels = 0
        for start, row in queue:
            entry = self._jobs[row[0]]
            pixels += entry.pixels
            full = len(chosen) == self._max_rows or (chosen and pixels > self._max_pixels)
            if full or start >= reached:
                reached = min(reached, start)
                break
            chosen.append(row)
            served[entry.tenant] += entry.pixels
        self._ahead = {tenant: at - reached for tenant, at in served.items() if at > reached}
        running = {job_id for job_id, _ in chosen}
        for job_id, entry in self._jobs.items():
            entry.running = job_id in running
        self._jobs = dict(sorted(self._jobs.items(), key=lambda item: item[1].running))
        return chosen

    def _queue(self) -> tuple[list[tuple[int, RowId]], int]:
        """Every row, by the pixels that its tenant will have had before it; and where to stop."""
        rows: defaultdict[str, list[RowId]] = defaultdict(list)
        for job_id, entry in self._jobs.items():
            rows[entry.tenant] += [(job_id, index) for index in entry.indexes]
        queue, ends = [], []
        for tenant, own in rows.items():
            at = first = self._ahead.get(tenant, 0)
            for row in round_robin(own, lambda row: row[0]):
                queue.append((at, row))
                at += self._jobs[row[0]].pixels
            ends.append(max(at, first + self._min_share))
        return sorted(queue, key=lambda item: item[0]), min(ends, default=0)
