"""Made-up turns, whose words stand out in whatever a template writes around them."""

from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.reply import pieces

QUESTION, REASONING, TEXT = "QuestionZq", "ReasoningZq", "TextZq"
FIRST, SECOND = "first_zq", "second_zq"
KEY, NEXT_KEY, VALUE, NEXT_VALUE = "key_zq", "next_zq", "ValueZq", "OtherZq"
USER = {"role": "user", "content": QUESTION}
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in (KEY, NEXT_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS},
    }
    for name in (FIRST, SECOND)
]

# (messages, template variables) -> all that follows the question; empty if the template refuses.
Render = Callable[[list[Json], Json], str]


class NotUnderstoodError(Exception):
    """A template writes calls in a way that a `ToolCallFormat` cannot describe."""


def turn(*arguments: Json, text: str = "", reasoning: str = "") -> Json:
    """An assistant's message, with a call for each of `arguments`."""
    calls = [
        {
            "id": f"call_IdentityZq{name[0]}",
            "type": "function",
            "function": {"name": name, "arguments": each},
        }
        for name, each in zip((FIRST, SECOND), arguments, strict=False)
    ]
    more: dict[str, Any] = {"tool_calls": calls, "reasoning_content": reasoning}
    return {"role": "assistant", "content": text} | {key: it for key, it in more.items() if it}


def between(text: str, start: str, end: str = "") -> str:
    """From the first `start` to the next `end`, or to the end of `text`."""
    _, found, rest = text.partition(start)
    if not found or end not in rest:
        raise NotUnderstoodError
    return rest.partition(end)[0] if end else rest


def common_prefix(*texts: str) -> str:
    """It never ends within a tag."""
    return "".join(_common(map(pieces, texts)))


def after_common_start(text: str, *others: str) -> str:
    """What follows the start that it shares with `others`, where white space does not count."""
    solid = ([piece for piece in pieces(each) if not piece.isspace()] for each in (text, *others))
    for piece in _common(solid):
        text = text.partition(piece)[2]
    return text


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_common(pieces(text)[::-1] for text in texts)))


def _common(series: Iterable[list[str]]) -> list[str]:
    columns = zip(*series, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
