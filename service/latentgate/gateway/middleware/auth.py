"""API keys, and host and origin checks, before any route runs."""

from hashlib import sha256
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from latentgate.gateway.errors import ErrorResponse
from latentgate.settings import HttpSettings
from latentgate_models.contract import RequestError

PROBES = ("/health", "/ready")
PUBLIC = ("/", "/docs", "/openapi.json")
ASSETS = "/playground/"
PUBLIC_FOLDERS = (ASSETS, "/v1/images/files/")  # an image's URL holds its own secret


def _digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()[:32]


class AuthMiddleware:
    """Sets `request.state.tenant`: a digest of the caller's key, or "" where there are no keys."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app = app
        self._tenants = {_digest(key.get_secret_value()) for key in settings.api_key}
        self._metrics_port = settings.metrics_port
        self._hosts = {"localhost", *map(str.lower, [settings.host, *settings.allowed_host])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        scraped = scope["server"][1] == self._metrics_port
        try:
            if scraped and path != "/metrics":
                raise RequestError("This port has only /metrics, /health and /ready.", status=404)
            if not self._tenants:
                self._refuse_other_sites(headers)
            keyless = (
                not self._tenants or scraped or path in PUBLIC or path.startswith(PUBLIC_FOLDERS)
            )
            scope.setdefault("state", {})["tenant"] = "" if keyless else self._tenant(headers)
        except RequestError as error:
            return await ErrorResponse(error.failure)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _tenant(self, headers: Headers) -> str:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        for each in key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            tenant = _digest(each.strip())  # comparing digests leaks no timing of a key
            if each and tenant in self._tenants:
                return tenant
        message = "Send a valid key as `Authorization: Bearer KEY`, or in `x-api-key`."
        raise RequestError(message, None, "invalid_api_key", 401)

    def _refuse_other_sites(self, headers: Headers) -> None:
        """With no key, any web page could call us: from its origin, or by rebinding its name."""
        host = headers.get("host", "localhost").lower()
        if not self._is_ours(host):
            raise RequestError(
                f"This server does not answer to the host {host!r}. "
                "Start it with --allowed-host or --api-key.",
                status=403,
            )
        if (origin := headers.get("origin")) and origin.lower().partition("://")[2] != host:
            raise RequestError(
                "Pages of other origins may call only a server started with --api-key.", status=403
            )

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ip_address(name))  # an address cannot be rebound
        except ValueError:
            return False
