"""Drives an image engine the way a worker does."""

import io
from collections import defaultdict

import numpy as np
from PIL import Image

from latentgate_models.contract import Done, Failed, Job
from latentgate_models.contract.image import ImageRequest, Picture


def job(prompt="a cab", *, id="job", seed=7, model="base", tenant="", **fields):
    return Job(id, model, ImageRequest(prompt, **fields), seed, tenant)


def run(engine, *jobs, log=(), apart=0):
    """Each job's events. Each joins `apart` steps after the one before."""
    events = defaultdict(list)

    def step():
        for job_id, event in engine.step():
            events[job_id].append(event)

    for each in jobs:
        engine.add(engine.prepare(each, log))
        for _ in range(apart):
            step()
    while not all(events[j.id] and isinstance(events[j.id][-1], Done | Failed) for j in jobs):
        step()
    return [events[each.id] for each in jobs]


def watch(monkeypatch, owner, method):
    """The list that will hold the first argument of each call."""
    seen, real = [], getattr(owner, method)

    def watched(first, *rest):
        seen.append(first)
        return real(first, *rest)

    monkeypatch.setattr(owner, method, watched)
    return seen


def pictures(events):
    return [event for event in events if isinstance(event, Picture)]


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)), dtype=int)


def draw(engine, *prompt, **fields):
    (events,) = run(engine, job(*prompt, **fields))
    assert isinstance(events[-1], Done), events[-1]
    return pixels(pictures(events)[0].data)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def distance(ours, theirs):
    """The largest difference in any channel of any pixel, out of 255."""
    return np.abs(np.asarray(ours, dtype=int) - np.asarray(theirs, dtype=int)).max()


def scene(width=32, height=32):
    """Smooth and lopsided, so that JPEG keeps it and a rotation shows."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return np.dstack([x, y, 255 - x * y / 255]).round().astype(np.uint8)


def hole(width=32, height=32):
    """A mask whose left half is transparent."""
    mask = np.full((height, width, 4), 255, np.uint8)
    mask[:, : width // 2, 3] = 0
    return mask
