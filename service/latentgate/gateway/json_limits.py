"""Counts a JSON text's values before it is parsed. Parsed, `[],` takes 25 times its bytes."""

from contextvars import ContextVar
from typing import Any

import pydantic_core

from latentgate_models.contract import RequestError

MAX_VALUES = 2_000_000
MAX_OBJECTS = 400_000  # of those values, and of keys: strings, arrays and objects
SLICE = 256 << 10  # bytes


class ValueCounter:
    """Takes text in pieces, cut anywhere."""

    def __init__(self) -> None:
        self._commas = self._quotes = self._containers = 0
        self._escape = b""  # a backslash that ended the last piece

    def feed(self, text: bytes) -> None:
        for start in range(0, len(text), SLICE):
            self._count(self._escape + text[start : start + SLICE])
            if self._commas >= MAX_VALUES:
                raise _too_many(f"{MAX_VALUES} JSON values")
            if self._containers + self._quotes // 2 > MAX_OBJECTS:
                raise _too_many(f"{MAX_OBJECTS} JSON strings, arrays and objects")

    def _count(self, text: bytes) -> None:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside_strings = b"".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        self._commas += outside_strings.count(b",")
        self._containers += outside_strings.count(b"[") + outside_strings.count(b"{")

    def end_text(self) -> None:
        """What comes next is another text, even if this one broke off within a string."""
        self._quotes, self._escape = self._quotes + self._quotes % 2, b""


request_counter = ContextVar[ValueCounter]("request_counter")


def parse_embedded(text: str) -> Any:
    """JSON within one of a body's strings, whose values count as the body's."""
    counter = request_counter.get(ValueCounter())
    counter.end_text()
    counter.feed(encoded := text.encode())
    return pydantic_core.from_json(encoded, allow_inf_nan=False)


def _too_many(limit: str) -> RequestError:
    return RequestError(f"The body is over the limit of {limit}.", code="too_complex")
