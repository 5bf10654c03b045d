"""Every failure leaves as OpenAI's error body or, on Anthropic's paths, as that API's."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from latentgate.broker.transport import UnavailableError
from latentgate.gateway.json import JsonResponse
from latentgate_models.contract import Failed, RequestError

UNAVAILABLE = Failed(503, "The job queue is not answering. Try again shortly.", code="unavailable")
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: Error


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused."},
    "5XX": {"model": ErrorBody, "description": "The queue is away, or the deadline passed."},
}


def error_body(failure: Failed) -> ErrorBody:
    usual = "server_error" if failure.status >= 500 else "invalid_request_error"
    kind = TYPES.get(failure.status, usual)
    return {
        "error": Error(message=failure.message, type=kind, param=failure.param, code=failure.code)
    }


def anthropic_error(failure: Failed) -> dict[str, Any]:
    usual = "api_error" if failure.status >= 500 else "invalid_request_error"
    error = {"type": ANTHROPIC_TYPES.get(failure.status, usual), "message": failure.message}
    return {"type": "error", "error": error}


class ErrorResponse(Response):
    def __init__(self, failure: Failed, headers: Mapping[str, str] | None = None) -> None:
        self._failure, self.background = failure, None
        self._own_headers = {**HEADERS.get(failure.status, {}), **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        render = anthropic_error if scope["path"].startswith(ANTHROPIC_PATH) else error_body
        response = JsonResponse(render(self._failure), self._failure.status, self._own_headers)
        await response(scope, receive, send)


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return ErrorResponse(error.failure)

    @app.exception_handler(UnavailableError)
    async def unavailable(_: Request, error: UnavailableError) -> Response:
        return ErrorResponse(UNAVAILABLE)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, RequestError):  # raised while FastAPI read the body
            return ErrorResponse(error.__cause__.failure)
        message = (
            f"{request.method} {request.scope['path']}: {error.detail}. See /docs for the API."
        )
        return ErrorResponse(Failed(error.status_code, message), error.headers)

    @app.exception_handler(RequestValidationError)
    @app.exception_handler(ValidationError)
    async def invalid(_: Request, error: RequestValidationError | ValidationError) -> Response:
        # A union reports each of its members. The one that was meant got furthest or, failing
        # that, objects to more than the input's type.
        worst = max(error.errors(), key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
        path = worst["loc"][isinstance(error, RequestValidationError) :]
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}"
            for part in path
            if isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))
        ).lstrip(".")
        if worst["type"] == "unsupported":
            field = f"{field}.{worst['ctx']['field']}".lstrip(".")
            message = f"`{field}` is not supported: {worst['msg']}."
            return ErrorResponse(Failed(400, message, field))
        cause = worst["msg"].removeprefix("Value error, ")
        return ErrorResponse(Failed(400, f"{field or 'The body'}: {cause}.", field or None))
