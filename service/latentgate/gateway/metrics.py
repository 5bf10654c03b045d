"""A gateway's Prometheus metrics. Labels hold only known models, routes and statuses."""

import logging
from collections.abc import Callable
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentgate.logs import about
from latentgate.metrics import SECONDS
from latentgate_models.contract import Done, Event, Failed, Job, Started
from latentgate_models.contract.text import Delta

logger = logging.getLogger(__name__)


class Metrics:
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
        self.jobs = gauge("jobs", "Unfinished jobs of all gateways.", "model", "state")
        self.workers = gauge("workers", "Live workers.", "model")
        self._ended = counter("jobs_ended", "Jobs followed to their end.", "model", "status")
        self._tokens = counter("tokens", "The usage reported to waiting callers.", "model", "kind")
        self._queue_wait = seconds("queue_wait", "From acceptance until a worker has the job.")
        self._first_token = seconds("time_to_first_token", "From acceptance to the first token.")
        self._next_token = seconds("time_between_tokens", "Of each job's first choice.")

    def observer(self, job: Job) -> Callable[[list[Event]], None]:
        """Takes the events of one job, accepted now, as they arrive."""
        model, accepted, spoke = job.model, monotonic(), 0.0

        def observe(events: list[Event]) -> None:
            nonlocal spoke
            now, tokens = monotonic(), 0
            for event in events:
                match event:
                    case Delta():
                        tokens += event.choice == 0
                    case Started():
                        self._queue_wait.labels(model).observe(now - accepted)
                    case Done() | Failed():
                        self._end(job, event, now - accepted)
            if tokens and spoke:  # tokens that travelled together share the wait
                gaps = self._next_token.labels(model)
                for _ in range(tokens):
                    gaps.observe((now - spoke) / tokens)
            elif tokens:
                self._first_token.labels(model).observe(now - accepted)
            spoke = now if tokens else spoke

        return observe

    def _end(self, job: Job, event: Done | Failed, seconds: float) -> None:
        status = event.status if isinstance(event, Failed) else 200
        logger.info("job delivered", extra=about(job, status=status, seconds=round(seconds, 3)))
        self._ended.labels(job.model, status).inc()
        if isinstance(event, Done):
            self._tokens.labels(job.model, "input").inc(event.input_tokens)
            self._tokens.labels(job.model, "cached").inc(event.cached_tokens)
            self._tokens.labels(job.model, "output").inc(event.output_tokens)


class CountResponses:
    """Counts by a route's pattern, never by the path that a client chose."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._responses = app, metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        def count(status: int) -> None:
            self._responses.labels(getattr(scope.get("route"), "path", "none"), status).inc()

        async def counted(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                begun = True
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, counted)
        except Exception:  # its 500 is sent from outside all middleware
            if not begun:
                count(500)
            raise
