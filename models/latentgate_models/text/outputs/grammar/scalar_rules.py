"""Writes scalars as Lark for notations other than JSON, where llguidance's `%json` cannot serve."""

import json
from typing import Any

from latentgate_models.text.outputs.formats.reply import CONSTANTS, ESCAPING_QUOTES, Notation, spell
from latentgate_models.text.outputs.grammar import patterns
from latentgate_models.text.outputs.grammar.schema import Scalar

ANYTHING = "/(?s:.*)/"
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-][0-9]{2}:[0-9]{2})"
FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}
_PYTHON_CHARACTER = r"""([^'\\\n]|\\['"\\bfnrt]|\\x[0-9a-f]{2}|\\u[0-9a-ce-f][0-9a-f]{3})"""


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


def non_strings(scalar: Scalar, notation: Notation, types: frozenset[str]) -> list[str]:
    """Expressions for those of the scalar's numbers, booleans and nulls that are of `types`."""
    listed = scalar.values(types - {"string"}) is not None
    numbers = None if listed else scalar.number_rule(types)
    return list(filter(None, [numbers, words(scalar, notation, types)]))


def words(scalar: Scalar, notation: Notation, types: frozenset[str]) -> str:
    """A terminal for its booleans, nulls and listed numbers that are of `types`, or nothing."""
    values: list[Any] | None = scalar.values(types - {"string"})
    if values is None:
        values = [True, False] * ("boolean" in scalar.types & types)
        values += [None] * ("null" in scalar.types & types)
    found = list(map(json.dumps, values))
    found += [CONSTANTS[word] for word in found if word in CONSTANTS and notation.python_constants]
    return " | ".join(map(text, found))


def verbatim(scalar: Scalar) -> str | None:
    """A terminal for its strings' own text, if it has any."""
    if (values := scalar.values(frozenset(["string"]))) is not None:
        return f"({' | '.join(map(text, values))})" if values else None
    if "string" not in scalar.types:
        return None
    terms = [*map(patterns.terminal, _regexes(scalar)), *scalar.lengths()]
    return f"({' & '.join(terms)})" if terms else ANYTHING


def quoted(scalar: Scalar, quote: str) -> str | None:
    """An expression for its strings between two of `quote`, which is one that escapes."""
    assert quote in ESCAPING_QUOTES
    if (values := scalar.values(frozenset(["string"]))) is not None:
        return " | ".join(text(quote + spell(value, quote) + quote) for value in values) or None
    if "string" not in scalar.types:
        return None
    if quote == '"':
        return scalar.string_rule()
    # A pattern is about the text itself, so it holds only where that needs no escapes.
    regexes = [regex for regex in _regexes(scalar) if not patterns.may_need_escapes(regex)]
    lengths = [length.replace("(?s:.", f"(?:{_PYTHON_CHARACTER}") for length in scalar.lengths()]
    terms = [f"/{_PYTHON_CHARACTER}*/", *map(patterns.terminal, regexes), *lengths]
    return f""""'" ({" & ".join(terms)}) "'\""""


def _regexes(scalar: Scalar) -> list[str]:
    formats = [each["format"] for each in scalar.keywords if "format" in each]
    return scalar.patterns() + [FORMATS[name] for name in formats if name in FORMATS]
