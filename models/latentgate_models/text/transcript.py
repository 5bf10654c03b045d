"""Turns a choice's bytes into what its client sees: reasoning, then text, then tool calls."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latentgate_models.contract.text import CallDelta
from latentgate_models.text.dialects import END_THINK, THINK, CallReader, Dialect


class Watch:
    """Passes text on, holding back an ending that may yet grow into one of the `needles`."""

    def __init__(self, needles: Sequence[str], only_first: bool = False) -> None:
        """With `only_first`, a needle counts only before any other text."""
        self._needles, self._only_first = needles, only_first
        self._held = ""

    def feed(self, text: str, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to release and, if a needle is found, all from it on."""
        text, self._held = self._held + text, ""
        if not self._needles:
            return text, None
        if self._only_first:
            bare = text.lstrip()
            if bare.startswith(tuple(self._needles)):
                return "", bare
            if last or not self._could_begin(bare):
                self._needles = ()
                return text, None
            safe = 0
        elif found := [at for needle in self._needles if (at := text.find(needle)) >= 0]:
            return text[: min(found)], text[min(found) :]
        elif last:
            return text, None
        else:
            safe = next(i for i in range(len(text) + 1) if self._could_begin(text[i:]))
        self._held = text[safe:]
        return text[:safe], None

    def _could_begin(self, text: str) -> bool:
        return any(needle.startswith(text) for needle in self._needles)


@dataclass(frozen=True)
class Calling:
    dialect: Dialect
    trigger: Watch
    begin: Callable[[str], bool]  # is given the text after the marker; false if it is no call


class Transcript:
    def __init__(
        self, stops: Sequence[str], thought: str | None, calling: Calling | None, drop_space: bool
    ) -> None:
        self.stopped = False
        self.calls: CallReader | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._calling, self._drop_space = Watch(stops), calling, drop_space
        self._before_thought = Watch([THINK], only_first=True) if thought == "possible" else None
        self._thought = Watch([END_THINK]) if thought == "open" else None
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
        if self._before_thought:
            text, found = self._before_thought.feed(text, last)
            if found:
                self._before_thought, self._thought = None, Watch([END_THINK])
                text = found.removeprefix(THINK)
        if self._thought:
            (reasoning, found), text = self._thought.feed(text, last), ""
            if found:
                self._thought, self._skip_blanks = None, True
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
        rest = found.removeprefix(self._calling.dialect.marker)
        if not self._calling.begin(rest):
            return text + found, []
        self.calls = CallReader(self._calling.dialect)
        return text, self.calls.feed(rest)
