"""Counts HTTP responses by route and status."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentgate.gateway.metrics import GatewayMetrics


class MetricsMiddleware:
    """Counts by a route's pattern, never by the path that a client chose."""

    def __init__(self, app: ASGIApp, metrics: GatewayMetrics) -> None:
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
