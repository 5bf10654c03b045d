"""Detokenizes a choice's bytes, and parses them into reasoning, then text, then tool calls."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latentgate_models.contract.text import CallDelta
from latentgate_models.text.outputs.stop_strings import StopMatcher
from latentgate_models.text.outputs.tool_parser import (
    END_THINK,
    THINK,
    ToolCallFormat,
    ToolCallParser,
)


@dataclass(frozen=True)
class ToolCallTrigger:
    call_format: ToolCallFormat
    trigger: StopMatcher
    begin: Callable[[str], bool]  # is given the text after the marker; false if it is no call


class OutputParser:
    def __init__(
        self,
        stops: Sequence[str],
        reasoning_state: str | None,
        calling: ToolCallTrigger | None,
        drop_space: bool,
    ) -> None:
        self.stopped = False
        self.calls: ToolCallParser | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._calling, self._drop_space = StopMatcher(stops), calling, drop_space
        self._before_reasoning = (
            StopMatcher([THINK], only_first=True) if reasoning_state == "possible" else None
        )
        self._reasoning = StopMatcher([END_THINK]) if reasoning_state == "open" else None
        self._skip_blanks = False

    def feed(self, piece: bytes, last: bool, may_stop: bool) -> tuple[str, str, list[CallDelta]]:
        """(text, reasoning, calls). With `last`, nothing is held back."""
        text = self._decoder.decode(piece, last)
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        if self.calls:
            return "", "", self.calls.feed(text)
        reasoning, text = self._split_reasoning(text, last)
        text, calls = self._split_calls(text, last)
        text, stop = self._stops.feed(text, last or bool(self.calls))
        if stop and not may_stop:
            return text + stop, reasoning, calls
        self.stopped = bool(stop)
        return text, reasoning, [] if stop else calls

    def _split_reasoning(self, text: str, last: bool) -> tuple[str, str]:
        reasoning = ""
        if self._before_reasoning:
            text, found = self._before_reasoning.feed(text, last)
            if found:
                self._before_reasoning, self._reasoning = None, StopMatcher([END_THINK])
                text = found.removeprefix(THINK)
        if self._reasoning:
            (reasoning, found), text = self._reasoning.feed(text, last), ""
            if found:
                self._reasoning, self._skip_blanks = None, True
                text = found.removeprefix(END_THINK)
        if self._skip_blanks:
            text = text.lstrip()
            self._skip_blanks = not text
        return reasoning, text

    def _split_calls(self, text: str, last: bool) -> tuple[str, list[CallDelta]]:
        if not self._calling:
            return text, []
        text, found = self._calling.trigger.feed(text, last)
        if not found:
            return text, []
        rest = found.removeprefix(self._calling.call_format.marker)
        if not self._calling.begin(rest):
            return text + found, []
        self.calls = ToolCallParser(self._calling.call_format)
        return text, self.calls.feed(rest)
