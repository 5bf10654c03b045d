"""uvicorn's HTTP/1.1 connection, with limits on its headers' size and on waiting for its client."""

import asyncio
from typing import Any, Literal

import msgspec
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from latentgate.gateway.errors import error_body
from latentgate_models.contract import Failed

MAX_HEADER_BYTES = 64 << 10  # with the request line. It holds for a chunked body's trailers too.
MIN_BODY_RATE = 4 << 10  # bytes a second
MAX_PIPELINED = 32  # requests that wait behind the one being answered
TICK = 1  # seconds

TOO_LARGE = Failed(431, f"The headers are over the limit of {MAX_HEADER_BYTES >> 10} kB.")
MALFORMED = Failed(400, "This is no valid HTTP/1.1 request.")


class LimitedConnection(HttpToolsProtocol):
    def __init__(
        self, *arguments: Any, client_timeout: float, read_timeout: float, **options: Any
    ) -> None:
        """A client has `client_timeout` seconds to send. It may stop reading for `read_timeout`,
        or during a shutdown for `client_timeout`."""
        super().__init__(*arguments, **options)
        self._client_timeout, self._read_timeout = client_timeout, read_timeout
        self._expecting: Literal["request", "headers", "body"] = "request"
        self._header_bytes = 0
        self._late = 0.0  # seconds that the client has kept us waiting for its request
        self._unsent, self._unread = 0, 0.0  # bytes, and the seconds for which none was taken

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(TICK, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """The parser keeps an unfinished header to itself, so it is fed only what is allowed."""
        self._unset_keepalive_if_required()
        while data and not self.transport.is_closing():
            if not (room := MAX_HEADER_BYTES - self._header_bytes):
                return self._refuse(TOO_LARGE)
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except HttpParserError:
                return self._refuse(MALFORMED)
            except HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(MALFORMED)
                data = b"".join([self._decline_upgrade(), piece[offer.args[0] :], data])
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expecting, self._late = "headers", 0

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        self._expecting, self._late, self._header_bytes = "body", 0, 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._late, self._header_bytes = max(self._late - len(body) / MIN_BODY_RATE, 0), 0

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
        self._expecting, self._late, self._header_bytes = "request", 0, 0

    def shutdown(self) -> None:
        super().shutdown()
        self._read_timeout = min(self._read_timeout, self._client_timeout)

    def _decline_upgrade(self) -> bytes:
        """The request's line and headers without `Upgrade`, for a new parser to read.

        httptools skips the body of a request with that header, which Java sends by default.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = HttpRequestParser(self)
        headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([b"%s %s HTTP/%s" % (method, self.url, version), *headers, b"\r\n"])

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK, self._tick)
        unsent = self.transport.get_write_buffer_size()
        self._unread = self._unread + TICK if unsent and unsent == self._unsent else 0
        self._unsent = unsent
        if self._unread > self._read_timeout:
            self.transport.abort()
        elif self._waits_for_client():
            self._late += TICK
            if self._late > self._client_timeout:
                self._time_out()

    def _waits_for_client(self) -> bool:
        if self.transport.is_closing() or self.flow.read_paused:
            return False
        return self._expecting == "body" or not self.cycle or self.cycle.response_complete

    def _time_out(self) -> None:
        limit = f"the limit of {self._client_timeout:g} s"
        if self._expecting == "headers":
            self._refuse(Failed(408, f"The headers took over {limit}."))
        elif self._expecting == "body" and not self.cycle.response_started:
            rate = f"{MIN_BODY_RATE >> 10} kB a second"
            self._refuse(Failed(408, f"The body fell behind {rate} by over {limit}."))
        else:
            self.transport.close()

    def _refuse(self, failure: Failed) -> None:
        body = msgspec.json.encode(error_body(failure))
        headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n"
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            self.transport.write(STATUS_LINE[failure.status] + headers % len(body) + b"\r\n" + body)
        self.transport.close()
