"""Streams tool calls, in any format, as names and JSON arguments.

Once a model opens a call, a grammar holds it to its format's exact layout. So the parser can
stream a call's arguments as they come, and never meets a malformed one.
"""

import json
import re
from collections.abc import Iterable, Mapping

from latentgate_models.contract.text import CallDelta
from latentgate_models.text.outputs.formats.reply import (
    BARE_KEY,
    NAME,
    PLACEHOLDERS,
    Notation,
    ToolCallFormat,
    ValueTags,
    pieces,
)
from latentgate_models.text.outputs.grammar.arguments import Argument, options_at, shapes_of
from latentgate_models.text.outputs.grammar.schema import Union
from latentgate_models.text.outputs.value_parser import OpenKey, StringParser, ValueParser


class _Verbatim:
    """A value that is a string unless, once it is whole, it reads as another that is allowed."""

    def __init__(self, tags: ValueTags, argument: Argument, notation: Notation) -> None:
        self._string = StringParser(tags.after, True, tags.followers)
        self._argument, self._others = argument, argument.types - {"string"}
        self._notation, self._held = notation, '"'

    def feed(self, text: str) -> tuple[str, str | None]:
        inner, rest = self._string.feed(text)
        self._held += inner + '"' * (rest is not None)
        if self._others and rest is None:
            return "", None
        held, self._held = self._held, ""
        return (self._others and self._other(json.loads(held))) or held, rest

    def _other(self, text: str) -> str | None:
        try:
            written, rest = ValueParser(self._notation).feed(f"{text}\0")
            value = json.loads(written, parse_constant=int)  # which refuses NaN and Infinity
            return written if rest == "\0" and self._argument.means(text, value) else None
        except (ValueError, OverflowError, RecursionError):
            return None


class ToolCallParser:
    """Reads the text from the first call's opening on."""

    def __init__(self, calls: ToolCallFormat, tools: Mapping[str, Union]) -> None:
        """`tools` has each one's arguments."""
        self._format, self._listed, self._tools = calls, calls.argument_list, tools
        self._unread, self._index, self._name = "", -1, ""
        self._head = self._head_pattern(calls.openings)
        self._value: ValueParser | _Verbatim | None = None
        self._keys: frozenset[str] = frozenset()  # that a list of arguments has had
        self._after = ""  # the last value's closing tag, while it is unread

    def feed(self, text: str, ended: bool = False) -> list[CallDelta]:
        self._unread += text
        deltas: list[CallDelta] = []

        def write(arguments: str) -> None:
            if deltas:
                deltas[-1].arguments += arguments
            elif arguments:
                deltas.append(CallDelta(self._index, None, arguments))

        while self._unread:
            if self._value:
                written, rest = self._value.feed(self._unread)
                self._unread, self._value = rest or "", self._value if rest is None else None
                write(written)
            elif head := self._head.match(self._unread):
                write(self._brace())
                deltas.append(self._begin_call(head))
            elif key := self._begin_argument():
                write(key)
            else:
                break
        if ended:
            write(self._brace())
        return deltas

    def open_key(self) -> OpenKey | None:
        if isinstance(self._value, ValueParser):
            return self._value.open_key()
        if self._value or not (self._listed and self._keys):
            return None
        lead = self._after + self._listed.separator
        ends = {pieces(tags.before)[0] for tags in self._listed.tags}
        return OpenKey(self._unread, self._keys, [(lead, end) for end in sorted(ends)])

    def _brace(self) -> str:
        return "}" if self._listed and self._index >= 0 else ""

    def _head_pattern(self, leads: Iterable[str]) -> re.Pattern[str]:
        """What ends the last call, and then the next one's name. A space may follow a marker."""
        middle = _either(self._format.middles) if any(self._format.middles) else r"(?=[^\w.:/-])"
        lead = _either(leads).replace(r"\]", r"\] ?").replace(">", "> ?")
        return re.compile(f"{lead}(?P<name>{PLACEHOLDERS[NAME]}){middle}")

    def _expect_joint(self, before: str) -> None:
        self._head = self._head_pattern(before + joint for joint in self._format.joints)

    def _begin_call(self, head: re.Match[str]) -> CallDelta:
        self._unread, self._name = self._unread[head.end() :], head["name"]
        self._index, self._keys, self._after = self._index + 1, frozenset(), ""
        self._expect_joint(self._listed.empty if self._listed else "")
        self._value = None if self._listed else ValueParser(self._format.notation)
        return CallDelta(self._index, self._name, "{" if self._listed else "")

    def _begin_argument(self) -> str:
        """The JSON text up to its value, or nothing if the text so far does not tell."""
        if not self._listed or self._index < 0:
            return ""
        lead = self._after + self._listed.separator if self._keys else self._listed.first
        shapes, all_tags = shapes_of(self._tools.get(self._name, Union())), self._listed.tags
        declared = {key for shape in shapes for key in [*shape.required, *shape.optional] if key}
        key = f"{_either(sorted(declared))}|{BARE_KEY}"
        befores = _either(tags.before for tags in all_tags)
        if not (found := re.match(f"{_either([lead])}({key})({befores})", self._unread)):
            return ""
        since = self._unread[found.end(1) :]
        if any(tags.before != since and tags.before.startswith(since) for tags in all_tags):
            return ""
        tags = next(tags for tags in all_tags if tags.before == found[2])
        argument = Argument(options_at(shapes, found[1]), tags.types)
        verbatim, first = tags.verbatim and "string" in argument.types, self._unread[found.end() :]
        if verbatim and argument.brackets and not first:
            return ""
        if verbatim and first[:1] not in argument.brackets:
            self._value, self._after = _Verbatim(tags, argument, self._format.notation), ""
        else:
            self._value, self._after = ValueParser(self._format.notation), tags.after
        self._expect_joint(self._after + self._listed.last)
        comma = ", " * bool(self._keys)
        self._unread, self._keys = self._unread[found.end() :], self._keys | {found[1]}
        return f"{comma}{json.dumps(found[1], ensure_ascii=False)}: "


def _either(texts: Iterable[str]) -> str:
    """A regex for the longest of `texts` that fits."""
    options = [re.escape(text) for text in sorted(texts, key=len, reverse=True)] or ["(?!)"]
    return f"(?:{'|'.join(options)})".translate(str.maketrans(PLACEHOLDERS))
