"""Responses made from a job's log: as one body, or as server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from latentgate.broker.gateway_client import PAGE, GatewayClient, Subscription
from latentgate.broker.transport import UnavailableError
from latentgate.gateway.errors import ErrorResponse
from latentgate.gateway.formatter import FrameStream, ResponseFormatter
from latentgate.gateway.json import JsonResponse
from latentgate_models.contract import Event, Failed, Job, Last

SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # tells nginx to pass each event on at once
]
# No blank line follows: the `openai` client would take that for an event, once it has seen an id.
KEEP_ALIVE = b": keep-alive\n"
# JSON allows these as they are, but clients that use `str.splitlines` would break lines there.
LINE_ENDS = {end.encode(): b"\\u%04x" % ord(end) for end in "\x85\u2028\u2029"}


def has_ended(events: list[Event]) -> bool:
    return bool(events) and isinstance(events[-1], Last)


async def build_full_body(formatter: ResponseFormatter, job: Job, log: list[Event]) -> object:
    """A long one is built on a thread, so that other streams go on meanwhile."""
    if len(log) > PAGE:
        return await asyncio.to_thread(formatter.full_body, job, log)
    return formatter.full_body(job, log)


@dataclass
class JobResponse(Response):
    broker: GatewayClient
    job: Job
    formatter: ResponseFormatter
    stream: bool
    keep_alive: float
    # A client that resumes gives the id of its last frame: (event number, frame of that event).
    # Anyone else is the job's own caller, whose hanging up cancels it.
    resume: tuple[int, int] | None = None
    observe: Callable[[list[Event]], None] = lambda events: None
    keep_result: bool = False  # the response points to the result, so that must stay
    background: None = None  # FastAPI reads it

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        after = self.resume[0] - 1 if self.resume and not self.formatter.stateful else 0
        with self.broker.subscribe(self.job.id, after) as subscription:
            write = self._stream if self.stream else self._send_full
            async with asyncio.TaskGroup() as group:
                writing = group.create_task(write(subscription, scope, receive, send))
                # The server reports a disconnect when the response is complete, too.
                while (await receive())["type"] != "http.disconnect":
                    pass
                hung_up = writing.cancel()
        if self.resume:
            return
        with suppress(UnavailableError):  # then it ends as abandoned, or expires
            if hung_up:
                await self.broker.cancel(self.job.id)
            elif not self.keep_result:
                await self.broker.mark_delivered(self.job.id)

    async def _next_events(self, subscription: Subscription) -> list[Event]:
        events = await self.broker.next_events(subscription, self.keep_alive)
        self.observe(events)
        return events

    async def _send_full(
        self, subscription: Subscription, scope: Scope, receive: Receive, send: Send
    ) -> None:
        log: list[Event] = []
        while not has_ended(log):
            log += await self._next_events(subscription)
        headers = {"x-request-id": self.job.id}
        if isinstance(log[-1], Failed):
            response: Response = ErrorResponse(log[-1], headers)
        else:
            response = JsonResponse(
                await build_full_body(self.formatter, self.job, log), headers=headers
            )
        await response(scope, receive, send)

    async def _stream(
        self, subscription: Subscription, scope: Scope, receive: Receive, send: Send
    ) -> None:
        number, frames = subscription.cursor, self.formatter.stream(self.job)
        # The headers wait for the worker's validation, so that a bad request gets a real status.
        events = [] if self.resume else await self._next_events(subscription)
        if events and isinstance(events[0], Failed):
            refusal = ErrorResponse(events[0], {"x-request-id": self.job.id})
            return await refusal(scope, receive, send)
        headers = [*SSE_HEADERS, (b"x-request-id", self.job.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            body = self._encode(frames, events, number + 1)
            number += len(events)
            more = not has_ended(events)
            await send(
                {"type": "http.response.body", "body": body or KEEP_ALIVE, "more_body": more}
            )
            if not more:
                return None
            events = await self._next_events(subscription)

    def _encode(self, frames: FrameStream, events: list[Event], first: int) -> bytes:
        """`first` is the first event's number."""
        lines, seen = [], self.resume or (0, 0)
        for number, event in enumerate(events, first):
            for part, frame in enumerate(frames(event), 1):
                if (number, part) > seen:
                    data = frame.data
                    text = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
                    label = b"event: %s\n" % frame.name.encode() if frame.name else b""
                    lines.append(b"%sid: %d-%d\ndata: %s\n\n" % (label, number, part, text))
        body = b"".join(lines)
        for end, escaped in () if body.isascii() else LINE_ENDS.items():
            body = body.replace(end, escaped)
        return body
