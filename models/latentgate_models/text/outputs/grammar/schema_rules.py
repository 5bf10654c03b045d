"""Writes a schema's graph as Lark rules for JSON, or for a model's own notation.

There is one layout, in JSON that of `json.dumps`: with free whitespace, a model can pad for ever.
Required keys come in the schema's order. Optional ones may come anywhere, since a fixed order would
forbid a key to a model that has already written a later one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from latentgate_models.text.outputs.formats.reply import (
    BARE_KEY,
    ESCAPING_QUOTES,
    JSON,
    Notation,
    spell,
)
from latentgate_models.text.outputs.grammar import patterns, scalar_rules
from latentgate_models.text.outputs.grammar.literals import Literals
from latentgate_models.text.outputs.grammar.scalar_rules import text
from latentgate_models.text.outputs.grammar.schema import Array, Object, Scalar, Union, satisfiable

PARAMETER_BITS = 64  # of a parametric rule in llguidance
# Each character has one spelling, so two keys are equal only if their bytes are.
ANY_KEY = {
    '"': r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"/',
    "'": r"/'([^'\\\x00-\x1f]|\\['\\nrt])*'/",
    "": f"/{BARE_KEY}/",
}


class ObjectSyntax(NamedTuple):
    """The Lark of an object's parts."""

    opening: str
    comma: str
    closing: str
    empty: str
    keys: Callable[[list[str]], str]  # a terminal for any of them
    other_key: Callable[[str | None], str]  # from a terminal for its text
    value: Callable[[Union], str]  # all that follows a key


class ValueRules:
    """The rules of any number of values, which share what they have in common."""

    def __init__(
        self, notation: Notation = JSON, prefix: str = "value", literals: Literals | None = None
    ) -> None:
        """`prefix` keeps the rules' names apart from those of another notation."""
        # Keys of objects that have more than a rule can remember. `unique_keys` does it for them.
        self.untracked_keys: set[str] = set()
        self._notation, self._prefix, self._literals = notation, prefix, literals or Literals({})
        self._syntax = ObjectSyntax(
            '"{"',
            text(notation.comma),
            '"}"',
            '"{" "}"',
            self._keys,
            self._other_key,
            lambda value: f"{text(notation.colon)} {self._name(value)}",
        )
        self._lines: list[str] = []
        self._names: dict[Union | str, str] = {}
        self._unwritten: list[Union] = []

    def add(self, value: Union) -> str:
        """The name of the rule for `value`."""
        return self._name(value)

    def __str__(self) -> str:
        while self._unwritten:
            union = self._unwritten.pop()
            options = [self.option(option) for option in union.options if satisfiable(option)]
            self._lines.append(f"{self._names[union]}: {' | '.join(dict.fromkeys(options))}")
        return "".join(f"{line}\n" for line in self._lines)

    def _name(self, value: Union) -> str:
        if len(value.options) == 1 and isinstance(value.options[0], Scalar):
            return self.option(value.options[0])
        if value not in self._names:
            self._names[value] = f"{self._prefix}_{len(self._names)}"
            self._unwritten.append(value)
        return self._names[value]

    def define(self, kind: str, body: str) -> str:
        """A `kind` in capitals makes a terminal."""
        if body not in self._names:
            name = f"{self._prefix}_{kind}_{len(self._names)}"
            self._names[body] = name.upper() if kind.isupper() else name
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def option(self, option: Union | Object | Array | Scalar) -> str:
        match option:
            case Union():
                return self._name(option)
            case Object():
                return self.object(option, self._syntax)
            case Array():
                return self._array(option)
        first, *more = self.scalar(option, option.types)
        return self.define("scalars", " | ".join([first, *more])) if more else first

    def scalar(self, scalar: Scalar, types: frozenset[str]) -> list[str]:
        """Rules for those of its values that are of `types`."""
        notation, rules = self._notation, []
        if (
            notation.quotes == JSON.quotes
            and not notation.python_constants
            and types >= scalar.types
        ):
            expressions = [scalar.rule]
        else:
            expressions = scalar_rules.non_strings(scalar, notation, types)
            for quote in notation.quotes if "string" in types else ():
                if quote in ESCAPING_QUOTES:
                    expressions += filter(None, [scalar_rules.quoted(scalar, quote)])
                elif body := scalar_rules.verbatim(scalar):
                    rules += [
                        f"{self._literals.rule(quote)} {self.define('TEXT', terminal)} {rest}"
                        for terminal, rest in self._literals.until(body, quote)
                    ]
        named = [
            self.define("scalar" if e.startswith("%json") else "SCALAR", e) for e in expressions
        ]
        return named + [self.define("string", rule) for rule in rules]

    def _array(self, array: Array) -> str:
        comma, items = self._syntax.comma, [*(array.prefix or [array.rest]), array.rest]
        most = min([array.most, *(i for i, item in enumerate(items) if not item.possible)])
        listed = int(min(len(items) - 1, most))
        rule = ""
        if most > listed:
            rule = _repeat(f"{comma} {self._name(array.rest)}", array.least - listed, most - listed)
        for i in reversed(range(listed)):
            rule = self.define("items", f"{comma if i else ''} {self._name(items[i])} {rule}")
            rule += "?" * (i >= array.least)
        return f'"[" {rule} "]"'

    def _keys(self, keys: list[str]) -> str:
        quotes = self._notation.key_quotes
        return " | ".join(
            text(quote + spell(key, quote) + quote) for key in keys for quote in quotes
        )

    def _other_key(self, pattern: str | None) -> str:
        def quoted(quote: str) -> str:
            sign = text(quote) * bool(quote)
            matching = f"({sign} ({patterns.UNESCAPED} & {pattern}) {sign})"
            return f"({ANY_KEY[quote]} & {matching})" if pattern else ANY_KEY[quote]

        return " | ".join(map(quoted, self._notation.key_quotes))

    def object(self, shape: Object, syntax: ObjectSyntax) -> str:
        def member(key: str, value: Union) -> str:
            return f"{self.define('KEY', syntax.keys([key]))} {syntax.value(value)}"

        opening, comma, closing, empty = syntax[:4]
        required = [member(key, value) for key, value in shape.required.items()]
        optional = {key: value for key, value in shape.optional.items() if value.possible}
        declared = [*shape.required, *shape.optional]
        undeclared = f" & ~({syntax.keys(declared)})" if declared else ""
        others = [
            f"{self.define('KEY', f'({syntax.other_key(key)}){undeclared}')} {syntax.value(value)}"
            for key, value in shape.others
            if value.possible
        ]
        # A model whose template sorts keys is used to that order, and not to the schema's.
        ordered = not self._notation.sorts_keys or len(required) < 2
        if not ordered and len(required) > PARAMETER_BITS // 2:
            pairs = sorted(zip(map(str.lower, shape.required), required, strict=True))
            required, ordered = [each for _, each in pairs], True
        # How many members there may be beside the required ones.
        least = max(shape.least - len(required), 0)
        most = min(shape.most - len(required), math.inf if others else len(optional))
        if not most and ordered:
            return f"{opening} {f' {comma} '.join(required)} {closing}" if required else empty
        if not optional and not required:
            other = self.define("member", " | ".join(others))
            repeated = f"{other} {_repeat(f'{comma} {other}', least - 1, most - 1)}"
            return f"{opening} {repeated} {closing}" + ("" if least else f" | {empty}")

        # The rules' parameter holds the required keys' progress, a count of the others, and then
        # a bit for each optional key.
        counted = max(len(required).bit_length(), 1) if ordered else len(required)
        whole = len(required) if ordered else 2**counted - 1
        used = counted + max(int(most if most < math.inf else least).bit_length(), 1)
        position, count = f"[0:{counted}]", f"[{counted}:{used}]"

        def room(added: int = 0) -> str:
            return f"lt({count}, {max(most - added, 0)})" if most < math.inf else "true"

        name = f"{self._prefix}_object_{len(self._lines)}"
        members = [
            f"{each} {name}_next::incr({position}) %if eq({position}, {i})"
            if ordered
            else f"{each} {name}_next::set_bit({i}) %if bit_clear({i})"
            for i, each in enumerate(required)
        ]
        if used + len(optional) <= PARAMETER_BITS:
            members += [
                f"{member(key, value)} {name}_count::set_bit({bit}) "
                f"%if and(bit_clear({bit}), {room()})"
                for bit, (key, value) in enumerate(optional.items(), used)
            ]
        else:
            others += self._untracked(optional, syntax)
            self.untracked_keys |= {spell(key, '"') for key in [*shape.required, *optional]}
        members += [f"{each} {name}_count::_ %if {room()}" for each in others]
        self._lines.append(f"{name}::_ : " + "\n | ".join(members))
        # What follows a required member, and one that is yet to be counted. Neither rule may be
        # written with the other: where `closing` is empty, llguidance would lose the `incr`.
        for rule, parameter, added in ("next", "_", 0), ("count", f"incr({count})", 1):
            self._lines += [
                f"{name}_{rule}::_ : {comma} {name}::{parameter} "
                f"%if or(lt({position}, {whole}), {room(added)})",
                f" | {closing} "
                f"%if and(eq({position}, {whole}), ge({count}, {max(least - added, 0)}))",
            ]
        return f"{opening} {name}::0x0" + ("" if required or least else f" | {empty}")

    def _untracked(self, optional: dict[str, Union], syntax: ObjectSyntax) -> list[str]:
        """Keys with the same rule for their values share a terminal, to keep the parser quick."""
        groups: dict[str, list[str]] = {}
        for key, value in optional.items():
            groups.setdefault(syntax.value(value), []).append(key)
        return [f"{self.define('KEY', syntax.keys(keys))} {v}" for v, keys in groups.items()]


def _repeat(rule: str, least: int, most: float) -> str:
    return f"({rule}){{{max(least, 0)},{most if most < math.inf else ''}}}" if most else ""
