"""Detokenizes a choice's bytes, and parses them into reasoning, text and tool calls."""

import codecs
from collections.abc import Sequence
from typing import Literal

import numpy as np

from latentgate_models.contract.text import CallDelta
from latentgate_models.text.outputs.formats.reply import JSON, Position, ReplyFormat
from latentgate_models.text.outputs.grammar.constraint import Constraint
from latentgate_models.text.outputs.stop_strings import StopMatcher
from latentgate_models.text.outputs.tool_parser import ToolCallParser
from latentgate_models.text.outputs.value_parser import ValueParser

Part = Literal["reasoning", "text", "calls"]


class OutputParser:
    def __init__(
        self,
        reply: ReplyFormat,
        position: Position,
        constraint: Constraint,
        stops: Sequence[str] = (),
        drop_space: bool = False,
    ) -> None:
        self.stop: str | None = None  # the text from a stop string on
        self.calls: ToolCallParser | None = None
        self._reply, self._constraint = reply, constraint
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._drop_space = StopMatcher(stops), drop_space
        self._document = ValueParser(JSON) if constraint.answer == "json" else None
        # A marker that a stop string spells is left to it. Text that a grammar holds has no end.
        self._text_ends = [
            end
            for end in reply.text_ends
            if not constraint.answer and not any(end in stop for stop in stops)
        ]
        self._triggers = reply.triggers(constraint.tools, held=bool(constraint.answer))
        self._starts: dict[str, Part] = {
            **dict.fromkeys([*self._triggers.first, *self._triggers.anywhere], "calls"),
            **dict.fromkeys([*reply.text_starts, reply.trailer], "text"),
            reply.reasoning_start: "reasoning",
        }
        self._starts.pop("", None)
        if position == "answer":
            del self._starts[reply.reasoning_start]
        self._part: Part | None = None  # `None` between two parts
        self._ends, self._held = StopMatcher([]), ""
        # What is dropped from the start of the next part.
        self._blanks = "\n" if position == "answer" and not constraint.answer else ""
        if position in ("reasoning", "text"):
            self._enter(position)

    def allowed(self) -> np.ndarray | None:
        """The mask of the tokens that may come next."""
        if not self._constraint.matcher:
            return None
        reader = self.calls or self._document
        open_key = reader.open_key() if reader else None
        return self._constraint.allowed(open_key, self._decoder.getstate()[0])

    def feed(
        self, piece: bytes, last: bool, may_stop: bool = True, ended: bool = False
    ) -> tuple[str, str, list[CallDelta]]:
        """(text, reasoning, calls). With `last` nothing is held back; `ended` is by the model."""
        text = self._decoder.decode(piece, last)
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        if self.calls:
            return "", "", self.calls.feed(text, ended)
        parts = self._split(text, last)
        calls = self._begin_calls(parts, ended) if parts["calls"] else []
        if self._document and self._document.feed(parts["text"])[1] is not None:
            self._document = None
        text, stop = self._stops.feed(parts["text"], last or bool(self.calls))
        if stop and not may_stop:
            return text + stop, parts["reasoning"], calls
        self.stop = stop
        return text, parts["reasoning"], [] if stop else calls

    def _split(self, text: str, last: bool) -> dict[Part, str]:
        parts: dict[Part, str] = {"reasoning": "", "text": "", "calls": ""}
        while True:
            if not self._part:
                text = self._next_part(text, last)
            if self._part in (None, "calls"):
                return parts | {"calls": text}
            if self._blanks and (text := text.lstrip(self._blanks)):
                self._blanks = ""
            before, found = self._ends.feed(text, last)
            parts[self._part] += before
            if not found:
                return parts
            found = found.lstrip()
            ends = [self._reply.reasoning_end] if self._part == "reasoning" else self._text_ends
            if not (end := next(filter(found.startswith, ends), "")):
                return parts | {"calls": found}
            self._blanks = "\n" if self._constraint.answer else " \t\r\n"
            self._part, text = None, found.removeprefix(end)

    def _next_part(self, text: str, last: bool) -> str:
        """Enters the part that `text` begins, if it tells, and returns what belongs to it."""
        text, self._held = self._held + text, ""
        header = self._reply.header
        bare = text.lstrip().removeprefix(header).lstrip()
        undecided = any(start != bare and start.startswith(bare) for start in self._starts)
        if undecided or (header and header.startswith(bare)):
            if not last:
                self._held = text
                return ""
            if self._reply.text_starts and bare not in self._starts:
                return ""
        start = max(filter(bare.startswith, self._starts), key=len, default="")
        self._enter(self._starts.get(start, "text"))
        if self._part == "calls":
            return bare
        return bare.removeprefix(start) if start or bare != text.lstrip() else text

    def _enter(self, part: Part) -> None:
        self._part = part
        if part == "reasoning":
            self._blanks, end = "\n", self._reply.reasoning_end
            self._ends = StopMatcher([end, f"\n{end}"])
        else:
            triggers = () if self._constraint.answer else self._triggers.anywhere
            padded = ["\n" * count + trigger for trigger in triggers for count in range(3)]
            self._ends = StopMatcher([*self._text_ends, *padded])

    def _begin_calls(self, parts: dict[Part, str], ended: bool) -> list[CallDelta]:
        if not self._constraint.begin_calls(parts["calls"]):
            parts["text"] += parts["calls"]
            self._enter("text")
            return []
        assert self._reply.calls
        self.calls = ToolCallParser(self._reply.calls, self._constraint.tools)
        return self.calls.feed(parts["calls"], ended)
