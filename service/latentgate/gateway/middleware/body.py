"""Limits the size of a body, and how many large ones a key may have in memory at once."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentgate.gateway.errors import ErrorResponse
from latentgate_models.contract import Failed, RequestError

SMALL = 256 << 10  # bytes of a body that are read without waiting


class _Allowance:
    """A semaphore that counts bytes. A small body may pass a large one that waits."""

    def __init__(self, size: int) -> None:
        self._free, self._freed = size, asyncio.Event()

    async def take(self, size: int) -> None:
        while size > self._free:
            self._freed.clear()
            await self._freed.wait()
        self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()


class BodyMiddleware:
    """A key's further bodies wait in their sockets until a route calls `state.release_body`."""

    def __init__(self, app: ASGIApp, max_body_mb: int) -> None:
        self._app, self._most = app, max_body_mb << 20
        self._allowances: dict[str, _Allowance] = defaultdict(lambda: _Allowance(2 * self._most))
        self._too_large = Failed(413, f"The body is over the limit of {max_body_mb} MB.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        size, received = int(Headers(scope=scope).get("content-length", self._most)), 0
        if size > self._most:
            return await ErrorResponse(self._too_large)(scope, receive, send)
        state = scope.setdefault("state", {})

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            before, received = received, received + len(message.get("body", b""))
            if received > self._most:
                raise RequestError(self._too_large.message, status=413)
            if before <= SMALL < received and "tenant" in state:
                allowance = self._allowances[state["tenant"]]
                await allowance.take(size)
                held.callback(allowance.give_back, size)
            return message

        with ExitStack() as held:
            state["release_body"] = held.close
            return await self._app(scope, limited, send)
