"""A gateway's Prometheus metrics. Labels hold only known models and statuses."""

from collections.abc import Callable
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from latentgate_models.contract import Done, Event, Failed, Started
from latentgate_models.contract.image import Picture
from latentgate_models.contract.text import Delta

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", *labels], "latentgate", registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, ["model", *labels], "latentgate", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                name, meaning, ["model"], "latentgate", "", "seconds", registry, buckets=SECONDS
            )

        self.accepted = counter("jobs_accepted", "Jobs that this gateway queued.")
        self.jobs = gauge("jobs", "Unfinished jobs of all gateways.", "state")
        self.workers = gauge("workers", "Live workers.")
        self._ended = counter("jobs_ended", "Jobs followed to their end, by HTTP status.", "status")
        self._tokens = counter("tokens", "Tokens of finished jobs.", "kind")
        self._images = counter("images", "Images delivered.")
        self._queue_wait = seconds("queue_wait", "From acceptance until a worker has the job.")
        self._first_token = seconds("time_to_first_token", "From acceptance to the first token.")

    def observer(self, model: str) -> Callable[[list[Event]], None]:
        """Takes the events of one job, accepted now, as they arrive."""
        accepted, has_spoken = monotonic(), False

        def observe(events: list[Event]) -> None:
            nonlocal has_spoken
            for event in events:
                match event:
                    case Delta() if not has_spoken:
                        has_spoken = True
                        self._first_token.labels(model).observe(monotonic() - accepted)
                    case Started():
                        self._queue_wait.labels(model).observe(monotonic() - accepted)
                    case Picture():
                        self._images.labels(model).inc()
                    case Failed():
                        self._ended.labels(model, event.status).inc()
                    case Done():
                        self._ended.labels(model, 200).inc()
                        self._tokens.labels(model, "input").inc(event.input_tokens)
                        self._tokens.labels(model, "cached").inc(event.cached_tokens)
                        self._tokens.labels(model, "output").inc(event.output_tokens)

        return observe
