"""What a tool's argument may be, for formats in which a string and a number look alike."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from latentgate_models.text.outputs.grammar import patterns, scalar_rules
from latentgate_models.text.outputs.grammar.scalar_rules import ANYTHING
from latentgate_models.text.outputs.grammar.schema import (
    Array,
    Object,
    Scalar,
    Union,
    satisfiable,
    type_of,
)

Option = Scalar | Object | Array
_BRACKETS = {"array": "[", "object": "{"}
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}


class Argument:
    """Those of its `options` that are of `types`, as text with no quotes around a string."""

    def __init__(self, options: list[Option], types: frozenset[str]) -> None:
        self.scalars = [option for option in options if isinstance(option, Scalar)]
        self.nested = [o for o in options if not isinstance(o, Scalar) and _types(o) <= types]
        self.types = types & frozenset[str]().union(*map(_types, options))
        scalars = self.scalars if "string" in types else []
        self.strings = list(filter(None, map(scalar_rules.verbatim, scalars)))  # terminals
        # What no string may begin with, since the lexer cannot leave it for an array or object.
        # Where any text is a string, the grammar need not tell them apart.
        self.brackets = [
            bracket
            for name, bracket in _BRACKETS.items()
            if name in self.types and ANYTHING not in self.strings
        ]

    def means(self, text: str, value: Any) -> bool:
        """Whether `text`, which the grammar admitted, is the `value` that it reads as, and not a
        string."""
        named = _TYPES.get(type(value), "null") in self.types and not isinstance(value, str)
        if named and _Validator().satisfies(value, [*self.scalars, *self.nested]):
            return True
        return not any(each == ANYTHING or patterns.matcher(each)(text) for each in self.strings)


def options_of(value: Union) -> Iterator[Option]:
    """Through any unions within it."""
    unions, seen = [value], {value}
    for union in unions:
        for option in filter(satisfiable, union.options):
            if not isinstance(option, Union):
                yield option
            elif option not in seen:
                seen.add(option)
                unions.append(option)


def shapes_of(arguments: Union) -> list[Object]:
    return [option for option in options_of(arguments) if isinstance(option, Object)]


def options_at(shapes: list[Object], key: str) -> list[Option]:
    return [option for shape in shapes for option in _Validator().member(shape, key)]


class _Validator:
    """Checks a whole value, in any layout. It remembers verdicts, as branches share subschemas."""

    def __init__(self) -> None:
        self._matcher = cache(patterns.matcher)
        self._verdicts: dict[tuple[int, Option], bool] = {}

    def member(self, shape: Object, key: str) -> list[Option]:
        others = (value for keys, value in shape.others if not keys or self._matcher(keys)(key))
        value = shape.required.get(key) or shape.optional.get(key) or next(others, Union())
        return list(options_of(value))

    def satisfies(self, value: Any, options: list[Option]) -> bool:
        for option in options:
            if (key := (id(value), option)) not in self._verdicts:
                self._verdicts[key] = self._fits(value, option)
            if self._verdicts[key]:
                return True
        return False

    def _fits(self, value: Any, option: Option) -> bool:
        match option:
            case Object(required, _, _, least, most) if isinstance(value, dict):
                return (
                    least <= len(value) <= most
                    and required.keys() <= value.keys()
                    and all(self.satisfies(v, self.member(option, k)) for k, v in value.items())
                )
            case Array(prefix, rest, least, most) if isinstance(value, list):
                items = zip(value, prefix + [rest] * len(value), strict=False)
                return least <= len(value) <= most and all(
                    self.satisfies(item, list(options_of(each))) for item, each in items
                )
            case Scalar(rule, types, keywords) if not isinstance(value, dict | list):
                return type_of(value) in types and (
                    not keywords or self._matcher(rule)(json.dumps(value, ensure_ascii=False))
                )
        return False


def _types(option: Option) -> frozenset[str]:
    if isinstance(option, Scalar):
        return option.types
    return frozenset(["object" if isinstance(option, Object) else "array"])
