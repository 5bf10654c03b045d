"""Reads a tokenizer's `response_template`, for what its chat template never renders.

It describes a parser, by regexes. A call that matches them is written out, and learned from as if
the chat template had written it.
"""

import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.known import Writer, python_calls, to_json


def reasoning_markers(template: Json) -> tuple[str, str] | None:
    for name in "reasoning_content", "thinking", "reasoning":
        field = template.get("fields", {}).get(name, {})
        start, end = (_anchor(field, side).strip() for side in ("open", "close"))
        if start and end:
            return start, end
    return None


def writer(template: Json) -> Writer | None:
    field = template.get("fields", {}).get("tool_calls", {})
    kind, options = field.get("content"), field.get("content_args", {})
    named = "(?P<name>" in field.get("open_pattern", "")

    def enclosed(content: str, name: str = "") -> str:
        return _anchor(field, "open", name=name) + content + _anchor(field, "close")

    def tag(key: str, value: Any) -> str:
        text = value if isinstance(value, str) else to_json(value)
        return _example(options["tag_pattern"], key=key, value=text)

    def record(function: Json) -> Json:
        """Under the keys that the template's `transform` reads."""
        paths = field.get("transform", {}).get("function")
        paths = paths if isinstance(paths, dict) else {}
        return {paths.get(k, k).strip("{}").split(".")[-1]: v for k, v in function.items()}

    def call(function: Json) -> str:
        if kind == "xml-inline":
            content = "".join(tag(*pair) for pair in function["arguments"].items())
        else:
            content = to_json(function["arguments"] if named else record(function))
        return enclosed(content, function["name"])

    if kind == "python-call-list":
        return lambda functions: enclosed(python_calls(functions))
    if kind == "json" and field.get("transform_each"):
        return lambda functions: enclosed(to_json(list(map(record, functions))))
    if kind == "xml-inline" or (kind == "json" and not options.get("string_delims")):
        return lambda functions: "".join(map(call, functions))
    return None


def _anchor(field: Json, side: str, **groups: str) -> str:
    literal = field.get(side, "")
    if pattern := field.get(f"{side}_pattern"):
        return _example(pattern, **groups)
    return literal if isinstance(literal, str) else literal[0]


def _example(pattern: str, **groups: str) -> str:
    """A text that `pattern` matches, with the given `groups` and with its optional tags."""
    try:
        tree = _parser.parse(pattern)
    except re.error:  # it may use extensions of the `regex` package
        return ""
    values = {number: groups.get(name) for name, number in tree.state.groupdict.items()}

    def write(nodes: Iterable[tuple[Any, Any]]) -> str:
        text = ""
        for operator, operand in nodes:
            match operator.name, operand:
                case "LITERAL", code:
                    text += chr(code)
                case "SUBPATTERN", (number, _, _, inner):
                    text += write(inner) if (value := values.get(number)) is None else value
                case "BRANCH", (_, branches):
                    text += write(branches[0])
                case "MAX_REPEAT" | "MIN_REPEAT", (least, _, inner):
                    text += write(inner) or " " * least
        return text

    return write(tree)
