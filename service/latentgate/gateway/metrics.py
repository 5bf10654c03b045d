"""A gateway's Prometheus metrics. Labels hold only known models, routes and statuses."""

import logging
from collections.abc import Callable
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from latentgate.logs import about
from latentgate.metrics import SECONDS
from latentgate_models.contract import Done, Event, Failed, Job, Started
from latentgate_models.contract.text import Delta

logger = logging.getLogger(__name__)


class GatewayMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "latentgate", registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "latentgate", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                name, meaning, ["model"], "latentgate", "", "seconds", registry, buckets=SECONDS
            )

        self.responses = counter("http_responses", "Responses begun.", "route", "status")
        self.broker_up = gauge("broker_up", "1 while the broker answers.")
        self.accepted = counter("jobs_accepted", "Jobs that this gateway queued.", "model")
        self.refused = counter("jobs_refused", "Jobs that found no room.", "model", "reason")
        self.store_used = gauge("store_used_bytes", "The memory that the job store takes.")
        self.store_limit = gauge("store_limit_bytes", "Redis's maxmemory, or 0.")
        self.jobs = gauge("jobs", "Unfinished jobs of all gateways.", "model", "state")
        self.workers = gauge("workers", "Live workers.", "model")
        self._ended = counter("jobs_ended", "Jobs followed to their end.", "model", "status")
        self._tokens = counter("tokens", "The usage reported to waiting callers.", "model", "kind")
        self._queue_wait = seconds("queue_wait", "From acceptance until a worker has the job.")
        self._first_token = seconds("time_to_first_token", "From acceptance to the first token.")
        self._next_token = seconds("time_between_tokens", "Of each job's first choice.")

    def observer(self, job: Job) -> Callable[[list[Event]], None]:
        """Takes the events of one job, accepted now, as they arrive."""
        model, accepted, last_token_at = job.model, monotonic(), 0.0

        def observe(events: list[Event]) -> None:
            nonlocal last_token_at
            now, tokens = monotonic(), 0
            for event in events:
                match event:
                    case Delta():
                        tokens += event.choice == 0
                    case Started():
                        self._queue_wait.labels(model).observe(now - accepted)
                    case Done() | Failed():
                        self._end(job, event, now - accepted)
            if tokens and last_token_at:  # tokens that travelled together share the wait
                gaps = self._next_token.labels(model)
                for _ in range(tokens):
                    gaps.observe((now - last_token_at) / tokens)
            elif tokens:
                self._first_token.labels(model).observe(now - accepted)
            last_token_at = now if tokens else last_token_at

        return observe

    def _end(self, job: Job, event: Done | Failed, seconds: float) -> None:
        status = event.status if isinstance(event, Failed) else 200
        logger.info("job delivered", extra=about(job, status=status, seconds=round(seconds, 3)))
        self._ended.labels(job.model, status).inc()
        if isinstance(event, Done):
            self._tokens.labels(job.model, "input").inc(event.input_tokens)
            self._tokens.labels(job.model, "cached").inc(event.cached_tokens)
            self._tokens.labels(job.model, "output").inc(event.output_tokens)
