"""Writes a schema's graph as Lark rules for JSON.

There is one layout, that of `json.dumps`: with free whitespace, a model can pad for ever. Required
keys come in the schema's order. Optional ones may come anywhere, since a fixed order would forbid
a key to a model that has already written a later one.
"""

import json
import math

from latentgate_models.text.outputs.grammar import patterns
from latentgate_models.text.outputs.grammar.schema import Array, Object, Union, satisfiable

PARAMETER_BITS = 64  # of a parametric rule in llguidance
# Each character has one spelling, so two keys are equal only if their bytes are.
ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"/'
COMMA, COLON = '", "', '": "'


class JsonRules:
    """The rules of any number of values, which share what they have in common."""

    def __init__(self) -> None:
        # Keys of objects that have more than a rule can remember. `UniqueKeys` does it for them.
        self.untracked_keys: set[bytes] = set()
        self._lines: list[str] = []
        self._names: dict[Union | str, str] = {}
        self._unwritten: list[Union] = []

    def add(self, value: Union) -> str:
        """The name of the rule for `value`."""
        name = self._name(value)
        while self._unwritten:
            union = self._unwritten.pop()
            options = [self._option(option) for option in union.options if satisfiable(option)]
            self._lines.append(f"{self._names[union]}: {' | '.join(dict.fromkeys(options))}")
        return name

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def _name(self, value: Union) -> str:
        if len(value.options) == 1 and isinstance(value.options[0], str):
            return self._option(value.options[0])
        if value not in self._names:
            self._names[value] = f"value_{len(self._names)}"
            self._unwritten.append(value)
        return self._names[value]

    def _define(self, prefix: str, body: str) -> str:
        """A `prefix` in capitals makes a terminal."""
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _option(self, option: Union | Object | Array | str) -> str:
        match option:
            case Union():
                return self._name(option)
            case Object():
                return self._object(option)
            case Array():
                return self._array(option)
        return self._define("scalar" if option.startswith("%json") else "SCALAR", option)

    def _array(self, array: Array) -> str:
        items = [*(array.prefix or [array.rest]), array.rest]
        most = min([array.most, *(i for i, item in enumerate(items) if not item.possible)])
        listed = int(min(len(items) - 1, most))
        rule = ""
        if most > listed:
            rule = _repeat(f"{COMMA} {self._name(array.rest)}", array.least - listed, most - listed)
        for i in reversed(range(listed)):
            rule = self._define("items", f"{COMMA if i else ''} {self._name(items[i])} {rule}")
            rule += "?" * (i >= array.least)
        return f'"[" {rule} "]"'

    def _member(self, key: str, value: Union) -> str:
        return f"{key} {COLON} {self._name(value)}"

    def _other_key(self, text: str | None, declared: list[str]) -> str:
        key = f'("\\"" ({patterns.UNESCAPED} & {text}) "\\"")' if text else ANY_KEY
        return self._define("KEY", f"{key} & ~({_keys(declared)})" if declared else key)

    def _object(self, shape: Object) -> str:
        required = [self._member(_keys([key]), value) for key, value in shape.required.items()]
        optional = {key: value for key, value in shape.optional.items() if value.possible}
        others = [
            self._member(self._other_key(text, [*shape.required, *shape.optional]), value)
            for text, value in shape.others
            if value.possible
        ]
        # How many members there may be beside the required ones.
        least = max(shape.least - len(required), 0)
        most = min(shape.most - len(required), math.inf if others else len(optional))
        if not most:
            return f'"{{" {f" {COMMA} ".join(required)} "}}"'
        if not optional and not required:
            other = self._define("member", " | ".join(others))
            repeated = f"{other} {_repeat(f'{COMMA} {other}', least - 1, most - 1)}"
            return f'"{{" ({repeated}){"?" * (not least)} "}}"'

        # The rules' parameter holds two counts, and then a bit for each optional key.
        counted = max(len(required).bit_length(), 1)
        used = counted + max(int(most if most < math.inf else least).bit_length(), 1)
        position, count = f"[0:{counted}]", f"[{counted}:{used}]"
        room = f"lt({count}, {most})" if most < math.inf else "true"
        name = f"object_{len(self._lines)}"
        members = [
            f"{member} {name}_next::incr({position}) %if eq({position}, {i})"
            for i, member in enumerate(required)
        ]
        if used + len(optional) <= PARAMETER_BITS:
            members += [
                f"{self._member(_keys([key]), value)} {name}_count::set_bit({bit}) "
                f"%if and(bit_clear({bit}), {room})"
                for bit, (key, value) in enumerate(optional.items(), used)
            ]
        else:
            others += self._untracked(optional)
            self.untracked_keys |= {_quoted(key).encode() for key in [*shape.required, *optional]}
        members += [f"{member} {name}_count::_ %if {room}" for member in others]
        self._lines += [
            f"{name}::_ : " + "\n | ".join(members),
            # The condition always holds. Without one, llguidance inlines the rule and loses `incr`.
            f"{name}_count::_ : {name}_next::incr({count}) %if ge({count}, 0)",
            f"{name}_next::_ : {COMMA} {name}::_ %if or(lt({position}, {len(required)}), {room})",
            f' | "}}" %if and(eq({position}, {len(required)}), ge({count}, {least}))',
        ]
        return f'"{{" {name}::0x0' + ("" if required or least else ' | "{" "}"')

    def _untracked(self, optional: dict[str, Union]) -> list[str]:
        """Keys with the same rule for their values share a terminal, to keep the parser quick."""
        groups: dict[str, list[str]] = {}
        for key, value in optional.items():
            groups.setdefault(self._name(value), []).append(key)
        return [f"{self._define('KEY', _keys(keys))} {COLON} {v}" for v, keys in groups.items()]


def _repeat(rule: str, least: int, most: float) -> str:
    return f"({rule}){{{max(least, 0)},{most if most < math.inf else ''}}}" if most else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _keys(keys: list[str]) -> str:
    return " | ".join(json.dumps(_quoted(key)) for key in keys)
