"""A worker's Prometheus metrics. They count every job once, whether or not a client follows it."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from latentgate.metrics import SECONDS
from latentgate_models.contract import Done, Engine, Event, Measured
from latentgate_models.contract.image import Picture
from latentgate_models.contract.text import Delta

PREFIX = "latentgate_worker"


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, ["model", *labels], PREFIX)


def _gauge(name: str, meaning: str) -> Gauge:
    # Under `serve`, a restarted worker's value replaces that of the one before it.
    return Gauge(name, meaning, ["model"], PREFIX, multiprocess_mode="mostrecent")


STEP = Histogram("step_seconds", "The engine's steps.", ["model"], PREFIX, buckets=SECONDS)
BATCH = Histogram(
    "batch_size", "Jobs in a step.", ["model"], PREFIX, buckets=[2**i for i in range(9)]
)
TOKENS = _counter("tokens", "Output tokens as they are made; others when a job ends.", "kind")
IMAGES = _counter("images", "Images made.")
FAILOVERS = _counter("failovers", "Jobs taken up again after a crash or a handover.")
ERRORS = _counter("errors", "Exceptions from the engine.", "stage")
# By their names in `Measured.gauges`.
GAUGES = {
    "kv_cache_usage": _gauge("kv_cache_usage", "The fraction of the KV cache that jobs hold."),
    "sequences": _gauge("sequences", "Text sequences in the batch."),
}
COUNTERS = {
    "preemptions_total": _counter("preemptions", "Sequences preempted for lack of KV cache.")
}


class WorkerMetrics:
    """Binds the labels once, which also makes each series start at zero."""

    def __init__(self, model: str, engine: Engine[Any]) -> None:
        self.failovers = FAILOVERS.labels(model)
        self.errors = {stage: ERRORS.labels(model, stage) for stage in ("prepare", "step")}
        self._model, self._engine = model, engine if isinstance(engine, Measured) else None
        self._step, self._batch = STEP.labels(model), BATCH.labels(model)
        self._tokens = {kind: TOKENS.labels(model, kind) for kind in ("input", "cached", "output")}
        self._images = IMAGES.labels(model)
        self._stats: Mapping[str, float] = {}

    def record_iteration(self) -> None:
        stats = self._engine.gauges() if self._engine else {}
        for name, value in stats.items() - self._stats.items():
            if name in GAUGES:
                GAUGES[name].labels(self._model).set(value)
            elif name in COUNTERS:
                COUNTERS[name].labels(self._model).inc(value - self._stats.get(name, 0))
        self._stats = stats

    def record_step(self, began: float, jobs: int, events: list[tuple[str, Event]]) -> None:
        self._step.observe(monotonic() - began)
        self._batch.observe(jobs)
        others = [event for _, event in events if not isinstance(event, Delta)]
        self._tokens["output"].inc(len(events) - len(others))
        for event in others:
            if isinstance(event, Picture):
                self._images.inc()
            elif isinstance(event, Done):
                self._tokens["input"].inc(event.input_tokens)
                self._tokens["cached"].inc(event.cached_tokens)
