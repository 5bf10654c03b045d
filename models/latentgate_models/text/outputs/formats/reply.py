"""The description of a model's replies, which drives both the grammar and the parser."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Placeholders in a format's text, and what each stands for.
NAME, ID, INDEX = "\x01", "\x02", "\x03"
PLACEHOLDERS = {NAME: r"[\w.:\/-]{1,128}", ID: "[A-Za-z0-9_-]{1,64}", INDEX: "[0-9]{1,4}"}
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_ ]+\]")
CONSTANTS = {"true": "True", "false": "False", "null": "None"}  # JSON's, and Python's
ESCAPING_QUOTES = ('"', "'")  # between any other quotes, text is verbatim
BARE_KEY = r"""[^\s<>"'=(){}\[\],:][^\n<>"'=(){}\[\],:]*"""  # one that no schema declares

# Where a prompt leaves the model: free to reason, reasoning, done with it, or within its text.
Position = Literal["start", "reasoning", "answer", "text"]


@dataclass(frozen=True)
class Notation:
    """How values are written: as JSON, as Python literals, or in a relative of these."""

    comma: str = ", "
    colon: str = ": "
    quotes: tuple[str, ...] = ('"',)
    key_quotes: tuple[str, ...] = ('"',)
    python_constants: bool = False  # beside JSON's
    sorts_keys: bool = False


JSON = Notation()


@dataclass(frozen=True)
class ValueTags:
    """What stands between an argument's key and its value, and after the value."""

    before: str
    after: str
    types: frozenset[str]  # of JSON Schema
    verbatim: bool  # a string is its own text, with no quotes or escapes
    followers: str = ""  # if `after` is a mere quote, it ends a string only before one of these


@dataclass(frozen=True)
class ArgumentList:
    """first KEY before VALUE after (separator KEY before VALUE after)* last, or else `empty`."""

    first: str
    separator: str
    last: str
    empty: str
    tags: tuple[ValueTags, ...]


@dataclass(frozen=True)
class ToolCallFormat:
    """opening NAME middle ARGUMENTS (joint NAME middle ARGUMENTS)* closing

    Each part may have several spellings. The first is the template's usual one.
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    joints: tuple[str, ...]  # none where a turn holds one call
    closings: tuple[str, ...]
    notation: Notation = JSON
    argument_list: ArgumentList | None = None  # `None` where the arguments are one object


class Triggers(NamedTuple):
    """Text that means that a call has begun."""

    anywhere: list[str]
    first: list[str]  # only before any text


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is a series of parts: reasoning, text, and last of all tool calls."""

    reasoning_start: str = ""
    reasoning_end: str = ""
    text_starts: tuple[str, ...] = ()  # where text has markers too, as channels do
    text_ends: tuple[str, ...] = ()
    header: str = ""  # may come before each part
    trailer: str = ""  # may come after the last text's end
    calls: ToolCallFormat | None = None

    def position(self, ending: str) -> Position:
        """Where a prompt with this `ending` leaves the model."""
        start, end = self.reasoning_start, self.reasoning_end
        if start and ending.rstrip().endswith(start):
            return "reasoning"
        closes = end and not self.header and end not in self.text_ends  # and only reasoning
        return "answer" if closes and ending.rstrip().endswith(end) else "start"

    def triggers(self, names: Collection[str], held: bool = False) -> Triggers:
        """The shortest text that tells a call from every other part. If a grammar has `held` the
        reply from its start, a call with no marker can wait for its arguments to tell."""
        triggers = Triggers([], [])
        if not (self.calls and names):
            return triggers
        others = [self.reasoning_start, *self.text_starts]
        for opening in self.calls.openings:
            if any(end in opening for end in self.text_ends):
                continue  # an empty text, and then another of the openings
            fixed, tag = re.split(f"[{ID}{INDEX}]", opening)[0], TAG.match(opening)
            distinct = not any(other.startswith(fixed) for other in others)
            if tag and not any(other.startswith(tag[0]) for other in others):
                triggers.anywhere.append(min(tag[0], fixed, key=len))
            elif distinct and TAG.search(f"{fixed}>"):
                (triggers.first if self.text_starts else triggers.anywhere).append(fixed)
            elif distinct and (self.text_starts or fixed != opening):
                triggers.first.append(fixed)
            else:
                middles = (re.split(f"[{NAME}{ID}{INDEX}]", m)[0] for m in self.calls.middles)
                after = {middle if held else middle[:1] for middle in middles}
                triggers.first.extend(opening + name + each for name in names for each in after)
        return triggers

    def markup(self, with_calls: bool) -> str:
        """Holds every marker that the parser must see, though its token be a special one."""
        parts = [self.reasoning_start, self.reasoning_end, self.header, self.trailer]
        parts += [*self.text_starts, *self.text_ends]
        if with_calls and (calls := self.calls):
            parts += [*calls.openings, *calls.middles, *calls.joints, *calls.closings]
            parts += calls.notation.quotes
            if listed := calls.argument_list:
                parts += [listed.first, listed.separator, listed.last, listed.empty]
                parts += [text for tags in listed.tags for text in (tags.before, tags.after)]
        return "\0".join(parts)


def spell(text: str, quote: str) -> str:
    """`text` as it stands between two of `quote`."""
    if quote not in ESCAPING_QUOTES:
        return text
    inner = json.dumps(text, ensure_ascii=False)[1:-1]
    return inner if quote == '"' else inner.replace('\\"', '"').replace("'", "\\'")


def pieces(text: str) -> list[str]:
    """Whole tags, and single characters."""
    return re.findall(f"{TAG.pattern}|.", text, re.DOTALL)
