"""Streams a value that is written in a model's notation as JSON text."""

import re
from collections.abc import Set
from json.encoder import encode_basestring
from typing import NamedTuple

from latentgate_models.text.outputs.formats.reply import CONSTANTS, ESCAPING_QUOTES, Notation
from latentgate_models.text.outputs.stop_strings import StopMatcher

_WORDS = {spelling: word for word, python in CONSTANTS.items() for spelling in (word, python)}
_NUMBER = re.compile(r"[-+.\deE]*")
_ESCAPE = re.compile(r"\\(?:x(\w\w)|U(\w{8})|([^xU]))", re.DOTALL)


class OpenKey(NamedTuple):
    """The place where an object's next key is due, or is being written."""

    so_far: str
    written: Set[str]  # the object's earlier keys, as they were spelled
    surroundings: list[tuple[str, str]]  # what may come before a key, and right after it


def _escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


class StringParser:
    """Reads a string from after its opening quote or tag, up to `end`."""

    def __init__(self, end: str, verbatim: bool, followers: str = "") -> None:
        ends = [end + follower for follower in followers] or [end, end.lstrip()]
        self._ends = StopMatcher(ends) if verbatim else None
        self._end, self._held = end, ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """More of the string, escaped for JSON. Once it has ended, also the text after it."""
        if self._ends:
            text, found = self._ends.feed(text)
            return _escaped(text), found and found.lstrip().removeprefix(self._end.lstrip())
        text, self._held, inner, at = self._held + text, "", "", 0
        if "\\" not in text:  # as in most tokens
            inner, ended, rest = text.partition(self._end)
            return _escaped(inner), rest if ended else None
        while at < len(text):
            if text[at] == self._end:
                return inner, text[at + 1 :]
            if text[at] != "\\":
                inner, at = inner + _escaped(text[at]), at + 1
            elif escape := _ESCAPE.match(text, at):
                code = escape[1] or escape[2]
                inner += _escaped(chr(int(code, 16))) if code else escape[0].replace("\\'", "'")
                at = escape.end()
            else:
                self._held = text[at:]
                break
        return inner, None


class ValueParser:
    """A grammar has checked the text, so this only has to find the value's parts."""

    def __init__(self, notation: Notation) -> None:
        self._notation, self._unread = notation, ""
        self._open: list[set[str] | None] = []  # each open object's keys; `None` for an array
        self._key_due = False
        self._string: StringParser | None = None
        self._begun = False

    def feed(self, text: str) -> tuple[str, str | None]:
        """More of the JSON text. Once the value has ended, also the text after it."""
        self._unread += text
        written = ""
        while self._unread and (more := self._next()) is not None:
            written += more
            if self._open or self._string or not self._begun:
                continue
            if not (_NUMBER.fullmatch(more) and (more or not self._unread)):
                return written, self._unread
        return written, None

    def open_key(self) -> OpenKey | None:
        if not self._key_due or not (written := self._open[-1]):
            return None
        comma, colon = self._notation.comma, self._notation.colon
        around = [(comma[1:] + quote, quote or colon[0]) for quote in self._notation.key_quotes]
        return OpenKey(self._unread, written, around)

    def _next(self) -> str | None:
        """Reads a little. `None` if that takes more text."""
        text = self._unread
        if self._string:
            inner, rest = self._string.feed(text)
            self._unread, self._string = rest or "", self._string if rest is None else None
            return inner + '"' * (rest is not None)
        if self._key_due and not text.lstrip().startswith("}"):
            return self._next_key()
        if self._begun and not self._open:  # within a number, or at its end
            return self._take(_NUMBER.match(text)[0])  # type: ignore[index]
        if text[0].isspace():
            return self._take(text[0]) and ""
        for word in () if text[0] in "{}[],:" else (*self._notation.quotes, *_WORDS):
            if text.startswith(word):
                self._take(word)
                if word not in _WORDS:
                    self._string = StringParser(word, verbatim=word not in ESCAPING_QUOTES)
                return _WORDS.get(word, '"')
            if word.startswith(text):
                return None
        match sign := self._take(text[0]):
            case "{":
                self._open, self._key_due = [*self._open, set()], True
            case "[":
                self._open.append(None)
            case "]" | "}":
                self._open, self._key_due = self._open[:-1], False
            case "," if self._open and self._open[-1] is not None:
                self._key_due = True
            case _ if self._open and self._unread[:1].isspace() and _NUMBER.fullmatch(sign):
                return f"{sign} "  # unchecked text such as [1 2] must not become [12]
        return sign + " " * (sign in ",:")

    def _next_key(self) -> str | None:
        """A key is read whole."""
        text = self._unread.lstrip()
        if quote := next((q for q in self._notation.key_quotes if q and text.startswith(q)), ""):
            inner, rest = StringParser(quote, verbatim=False).feed(text[1:])
            spelled = text[1 : len(text) - len(rest or "") - 1]
        else:  # it may hold a colon itself, as dc:title does
            starts = "|".join(map(re.escape, [*self._notation.quotes, *_WORDS]))
            if not (colon := re.search(rf":\s*(?:[-\d\[{{]|{starts})", text)):
                return None
            spelled, rest = text[: colon.start()], text[colon.start() :]
            inner = _escaped(spelled)
        if rest is None:
            return None
        keys = self._open[-1] = self._open[-1] or set()
        keys.add(spelled)
        self._unread, self._key_due = rest, False
        return f'"{inner}"'

    def _take(self, text: str) -> str:
        self._unread, self._begun = self._unread[len(text) :], self._begun or not text.isspace()
        return text
