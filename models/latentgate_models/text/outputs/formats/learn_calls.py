"""Learns how tool calls are written, from what a template puts between their words."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.probes import (
    FIRST,
    KEY,
    NEXT_KEY,
    NEXT_VALUE,
    SECOND,
    VALUE,
    NotUnderstoodError,
    between,
    common_prefix,
    common_suffix,
)
from latentgate_models.text.outputs.formats.reply import (
    ESCAPING_QUOTES,
    ID,
    INDEX,
    NAME,
    ArgumentList,
    Notation,
    ToolCallFormat,
    ValueTags,
)
from latentgate_models.text.outputs.grammar.schema import read_parameters
from latentgate_models.text.outputs.tool_parser import ToolCallParser

Write = Callable[..., str]  # the arguments of each call -> the turn

PAIR = {KEY: VALUE, NEXT_KEY: NEXT_VALUE}
LINES = f"{VALUE}\n{VALUE}"
NESTED = {KEY: {NEXT_KEY: [True, None, 1.5, {"b": "é", "a": []}]}, NEXT_KEY: LINES}
# For each type but strings: a value, and how to find it in a template's text.
SAMPLES = {
    "integer": (7305, "7305"),
    "number": (7305.5, r"7305\.5"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([7305], r"\[\s*7305\s*\]"),
    "object": ({"a": 7305}, r"\{[^{}]*7305\s*\}"),
}
OBJECT = re.compile(
    rf"""\{{\s*(?P<key>["']?){KEY}(?P=key)(?P<colon>: ?)(?P<quote>\S+?){VALUE}(?P=quote)"""
    rf"""(?P<comma>,\s*)(?P=key){NEXT_KEY}(?P=key): ?(?P=quote){NEXT_VALUE}(?P=quote)\s*\}}"""
)


def learn_calls(write: Write, openings: list[str], closing: Callable[[str], str]) -> ToolCallFormat:
    """`closing` takes the end of the turn off a text."""

    def after_name(*arguments: Json) -> str:
        return _general(write(*arguments).partition(FIRST)[2])

    if OBJECT.search(after_name(PAIR)):
        calls = _with_an_object(after_name, closing)
    else:
        calls = _with_a_list(after_name, closing)
    unsorted = after_name({NEXT_KEY: NEXT_VALUE, KEY: VALUE})
    python_constants = bool(re.search("True|None", after_name(NESTED | {"a": True, "b": None})))
    calls = replace(
        calls,
        openings=tuple(dict.fromkeys(map(_general, openings))),
        closings=tuple(dict.fromkeys([calls.closings[0], calls.closings[0].rstrip()])),
        notation=replace(
            calls.notation,
            sorts_keys=unsorted.find(KEY) < unsorted.find(NEXT_KEY),
            python_constants=python_constants,
        ),
    )
    _check(calls, write)
    return calls


def _general(text: str) -> str:
    """With placeholders for a repeated name and for a call's number."""
    return re.sub(r'(?<=[:"=])\d(?![\w.>|])', INDEX, text.replace(FIRST, NAME))


def _joints(two_calls: str, last: str = "") -> tuple[str, ...]:
    """`two_calls` begins where the first call's last value has ended."""
    joint, found, _ = two_calls.partition(SECOND)
    return (joint.removeprefix(last),) if found else ()


def _with_an_object(after_name: Write, closing: Callable[[str], str]) -> ToolCallFormat:
    text, two = after_name(PAIR), after_name(PAIR, PAIR)
    found, first = OBJECT.search(text), OBJECT.search(two)
    assert found
    key, quote = found["key"], found["quote"]
    notation = Notation(
        "," if found["comma"] == "," else ", ",
        found["colon"],
        ESCAPING_QUOTES if quote == "'" else (quote,),
        ESCAPING_QUOTES if key == "'" else (key,),
    )
    joints = _joints(two[first.end() :]) if first else ()
    return ToolCallFormat(
        (), (text[: found.start()],), joints, (closing(text[found.end() :]),), notation
    )


def _with_a_list(after_name: Write, closing: Callable[[str], str]) -> ToolCallFormat:
    text, without = after_name(PAIR), closing(after_name({}))
    gap, tail = between(text, VALUE, NEXT_KEY), closing(between(text, NEXT_VALUE))
    if not (after := common_prefix(gap, tail).rstrip()):
        raise NotUnderstoodError
    separator, tail = gap.removeprefix(after), tail.removeprefix(after)
    end = common_suffix(tail, without)
    first, last, empty = text.partition(KEY)[0], tail.removesuffix(end), without.removesuffix(end)
    middle = common_prefix(first, empty)
    joints = _joints(after_name(PAIR, PAIR).partition(NEXT_VALUE)[2], after + last)

    def around(value: object, pattern: str) -> tuple[str, str] | None:
        text = after_name(PAIR | {KEY: value}).partition(KEY)[2].partition(NEXT_KEY)[0]
        found = re.search(pattern, text := text.removesuffix(separator))
        return found and (text[: found.start()], text[found.end() :])

    types: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, sample in SAMPLES.items():
        if not (found := around(*sample) or around(*SAMPLES["integer"])):
            raise NotUnderstoodError
        types[found].add(name)
    plain, lines = (between(text, KEY, VALUE), after), around(LINES, LINES)
    if not lines:  # strings are quoted and escaped, like those within other values
        plain = plain[0][:-1], after[1:]
    for found in filter(None, [plain, lines]):
        types[found].add("string")
    followers = "".join(sorted({each[:1] for each in (separator, last + end)}))
    tags = tuple(
        ValueTags(*pair, frozenset(names), bool(lines), followers * (pair[1] in ESCAPING_QUOTES))
        for pair, names in types.items()
    )
    nested = after_name({KEY: [{"a": VALUE}], NEXT_KEY: {"a": VALUE}})
    notation = Notation(
        *((",", ":") if f'"a":"{VALUE}"' in nested else (", ", ": ")),
        ESCAPING_QUOTES if f"'{VALUE}'" in nested + text else ('"',),
        ESCAPING_QUOTES if "'a'" in nested else ('"',),
    )
    listed = ArgumentList(
        first.removeprefix(middle), separator, last, empty.removeprefix(middle), tags
    )
    return ToolCallFormat((), (middle,), joints, (end,), notation, listed)


def _check(calls: ToolCallFormat, write: Write) -> None:
    """The parser must read back what the template writes."""
    wanted = [NESTED, {}] if calls.joints else [NESTED]
    before, name, after = write(*wanted).partition(FIRST)
    opening = max((o for o in calls.openings if _general(before).endswith(o)), key=len, default="")
    schema = {"properties": {KEY: {"type": "object"}, NEXT_KEY: {"type": "string"}}}
    parser = ToolCallParser(calls, {FIRST: read_parameters(schema)})
    text = before[len(before) - len(opening) :] + name + after
    deltas = parser.feed(text.replace(ID, "id"), ended=True)
    texts = ["".join(d.arguments for d in deltas if d.index == i) for i in range(len(wanted))]
    try:
        if list(map(json.loads, texts)) == wanted:
            return
    except ValueError:
        pass
    raise NotUnderstoodError
