"""Reads a JSON schema into a graph of objects, arrays, unions and scalars.

`$ref` and `allOf` are merged away, so that each object knows all of its keys. Scalars are left to
llguidance. The graph says nothing of how objects and arrays are written: see `schema_rules`.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.grammar import patterns

MAX_COMBINATIONS = 1024  # of the branches of several `anyOf`s that apply to one value
MAX_KEY_PATTERNS = 6  # in one object, where each subset of them is a kind of key
MAX_COUNT = 1 << 24  # of items, keys or characters: no reply is long enough to pass a higher limit
MAX_WORK = 200_000  # subschemas visited
# Closing an object completes a few of the parser's items for each of its members.
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)

_SCHEMA, _NUMBER = (dict, bool), (int, float)
_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_SCALAR_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _NUMBER),
    **dict.fromkeys(["minLength", "maxLength"], int),
    **dict.fromkeys(["pattern", "format"], str),
    "multipleOf": _NUMBER,
    "enum": list,
}
# Each keyword that is enforced, and the type of its value.
_KEYWORDS: dict[str, Any] = {
    **_SCALAR_KEYWORDS,
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems", "required"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["additionalProperties", "additionalItems", "propertyNames"], _SCHEMA),
    **dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties"], int),
    "items": (dict, bool, list),
    "type": (str, list),
    "$ref": str,
    "const": object,
}
# These restrict a value too. Any other keyword is an annotation.
_UNENFORCEABLE = set(
    "not if contains uniqueItems dependencies dependentRequired dependentSchemas "
    "unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef".split()
)


class SchemaError(ValueError):
    pass


@dataclass(eq=False)
class Union:
    """Any one of `options`."""

    options: list["Union | Object | Array | Scalar"] = field(default_factory=list)
    possible: bool = False  # whether any value satisfies it


@dataclass(eq=False)
class Scalar:
    """Strings, numbers, booleans and null. The methods serve notations other than JSON."""

    rule: str  # a Lark expression for them in JSON
    types: frozenset[str]
    keywords: list[Json]  # one in each

    def values(self, types: frozenset[str]) -> list[Any] | None:
        """Those of `types`, if the schema lists its values."""
        if not (enums := _each(self.keywords, "enum")):
            return None
        values = [value for value in enums[0] if type_of(value) in self.types & types]
        if len(self.keywords) == 1:
            return values
        return [v for v in values if not _problem(_json({"allOf": [{"const": v}, *self.keywords]}))]

    def number_rule(self, types: frozenset[str]) -> str | None:
        return self._only(types & {"integer", "number"})

    def string_rule(self) -> str | None:
        return self._only(frozenset(["string"]))

    def patterns(self) -> list[str]:
        return list(filter(_is_terminal, _each(self.keywords, "pattern")))

    def lengths(self) -> list[str]:
        return _lengths(self.keywords)

    def _only(self, types: frozenset[str]) -> str | None:
        if self.types <= types:
            return self.rule
        rule = _json({"allOf": [{"type": sorted(types & self.types)}, *self.keywords]})
        return rule if types & self.types and not _problem(rule) else None


@dataclass(eq=False)
class Array:
    prefix: list[Union]
    rest: Union
    least: int
    most: float


@dataclass(eq=False)
class Object:
    required: dict[str, Union]  # in the schema's order
    optional: dict[str, Union]
    others: list[tuple[str | None, Union]]  # undeclared keys: a terminal for their text, or any
    least: int
    most: float


# What one value must satisfy: sets of keywords (dicts), and one schema of each list.
_Terms = list[Json | list[Any]]


def read_schema(schema: Json) -> Union:
    """Raises `SchemaError` unless all of `schema` can be enforced."""
    value = _Reader(schema, lenient=False).read([schema])
    if not value.possible:
        raise SchemaError("no value satisfies it")
    return value


def read_parameters(schema: Json) -> Union:
    """As much of a tool's schema as can be enforced. One odd tool must not refuse a whole turn."""
    try:
        value = _Reader(schema, lenient=True).read([schema | {"type": "object"}])
        if value.possible:
            return value
    except SchemaError:
        pass
    return read_schema({"type": "object"})


def satisfiable(option: Union | Object | Array | Scalar) -> bool:
    match option:
        case Union():
            return option.possible
        case Array(prefix, rest, least, most):
            return least <= most and all(item.possible for item in [*prefix, rest][:least])
        case Object(required, optional, others, least, most):
            room = len(required) + sum(value.possible for value in optional.values())
            return (
                all(value.possible for value in required.values())
                and max(least, len(required)) <= most
                and (least <= room or any(value.possible for _, value in others))
            )
    return True


class _Reader:
    def __init__(self, root: Json, lenient: bool) -> None:
        self._root, self._lenient, self._work = root, lenient, 0
        self._checked: dict[int, tuple[Any, list[Any]]] = {}  # by `id`, which the pair keeps alive
        self._unions: dict[tuple[int, ...], Union] = {}
        self._unread: list[tuple[Union, _Terms]] = []

    def read(self, schemas: list[Any]) -> Union:
        anything = self._value([])
        root = self._value(schemas)
        for union, terms in self._unread:  # it grows meanwhile, so a deep schema needs no stack
            union.options = list(self._options(terms, arguments=self._lenient and union is root))
        self._find_possible()
        if self._lenient and not root.possible:  # let go of the values that nothing satisfies
            for union in reversed(self._unions.values()):
                for option in union.options:
                    if isinstance(option, Object):
                        option.required = {
                            key: value if value.options else anything
                            for key, value in option.required.items()
                        }
            self._find_possible()
        return root

    def _find_possible(self) -> None:
        unknown = [union for union in reversed(self._unions.values()) if not union.possible]
        while unknown:
            for union in unknown:
                union.possible = any(map(satisfiable, union.options))
            if not any(union.possible for union in unknown):
                return
            unknown = [union for union in unknown if not union.possible]
            self._spend(len(unknown))

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise SchemaError("it is too complex")

    def _let_go(self, keyword: str, cause: str) -> None:
        if not self._lenient:
            raise SchemaError(f"`{keyword}`: {cause}")

    def _value(self, schemas: list[Any]) -> Union:
        return self._union(self._terms(schemas))

    def _union(self, terms: _Terms) -> Union:
        unique = {id(term): term for term in terms}
        self._spend(len(terms))
        if (key := tuple(unique)) not in self._unions:
            self._unions[key] = Union()
            self._unread.append((self._unions[key], list(unique.values())))
        return self._unions[key]

    def _terms(self, schemas: list[Any]) -> _Terms:
        terms: _Terms = []
        seen, stack = set(), [(schema,) for schema in reversed(schemas)]
        while stack:
            self._spend(1)
            if not isinstance(part := stack.pop(), tuple):
                terms.append(part)
            elif (key := id(schema := part[0])) not in seen:
                seen.add(key)
                if key not in self._checked:
                    self._checked[key] = schema, self._parts(schema)
                stack += reversed(self._checked[key][1])
        return terms

    def _parts(self, schema: Any) -> list[Any]:
        """A schema's terms, and in 1-tuples the schemas that it includes, in the order written."""
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self._let_go(json.dumps(schema)[:50], "this is not a schema")
            return [[]] if schema is False else []
        own: Json = {}
        parts: list[Any] = []
        for keyword, value in schema.items():
            if keyword in _UNENFORCEABLE and (keyword, value) != ("uniqueItems", False):
                if (keyword, value) == ("not", {}):  # Zod's `never`
                    return [[]]
                self._let_go(keyword, "this keyword is not supported")
            elif keyword not in _KEYWORDS:
                continue
            elif not _well_formed(keyword, value):
                self._let_go(keyword, f"{json.dumps(value)[:50]} is not a valid value")
            elif keyword == "$ref":
                parts.append((self._resolve(value),))
            elif keyword == "allOf":
                parts += [(included,) for included in value]
            elif keyword in ("anyOf", "oneOf"):
                parts.append(value)
            elif keyword in ("const", "enum"):
                values = [value] if keyword == "const" else value
                nested = any(isinstance(value, dict | list) for value in values)
                parts.append(list(map(_exactly, values)) if nested else {"enum": values})
            else:
                own[keyword] = value
                if keyword == "properties":
                    parts.append(own)
        if isinstance(own.get("items"), list):  # tuples, before the draft of 2020
            own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:
                own[exclusive] = own.pop(bound)  # draft 4
        return parts if "properties" in own or not own else [*parts, own]

    def _resolve(self, reference: str) -> Any:
        address, _, pointer = unquote(reference).partition("#")
        try:
            if pointer and not pointer.startswith("/"):
                return self._named[f"#{pointer}"]
            found: Any = self._named[address] if address else self._root
            for step in pointer.split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                found = found[int(step) if isinstance(found, list) else step]
            return found
        except (LookupError, TypeError, ValueError):
            self._let_go("$ref", f"{reference!r} is not in the schema")
            return True

    @cached_property
    def _named(self) -> dict[str, Json]:
        named, values = {}, list[Any]([self._root])
        for value in values:
            if isinstance(value, dict):
                for keyword, sign in ("$id", ""), ("$anchor", "#"):
                    if isinstance(value.get(keyword), str):
                        named[sign + value[keyword]] = value
                values += value.values()
            elif isinstance(value, list):
                values += value
        return named

    def _options(self, terms: _Terms, arguments: bool) -> Iterator[Union | Object | Array | Scalar]:
        choices = [term for term in terms if isinstance(term, list)]
        while len(choices) > 1 and math.prod(map(len, choices)) > MAX_COMBINATIONS:
            self._let_go("anyOf", f"several of them combine in over {MAX_COMBINATIONS} ways")
            dropped = choices.pop()
            terms = [term for term in terms if term is not dropped]
        if choices:
            at = next(i for i, term in enumerate(terms) if term is choices[0])
            for branch in choices[0]:
                yield self._union([*terms[:at], *self._terms([branch]), *terms[at + 1 :]])
            return
        sets, types = [term for term in terms if isinstance(term, dict)], set(_TYPES)
        for named in map(_listed, _each(sets, "type")):
            types &= {*named, "integer"} if "number" in named else set(named)
        if scalars := types - {"array", "object"}:
            yield from self._scalars(sets, scalars)
        if "array" in types and not _each(sets, "enum"):
            yield self._array(sets)
        if "object" in types and not _each(sets, "enum"):
            yield self._object(sets, arguments)

    def _array(self, sets: list[Json]) -> Array:
        def item(i: int) -> Union:
            listed = [(s.get("prefixItems", []), s.get("items", True)) for s in sets]
            return self._value([prefix[i] if i < len(prefix) else rest for prefix, rest in listed])

        length = max(map(len, _each(sets, "prefixItems")), default=0)
        return Array(list(map(item, range(length))), item(length), *_bounds(sets, "Items"))

    def _object(self, sets: list[Json], arguments: bool) -> Object:
        """A tool's `arguments` take no undeclared key unless their schema speaks of such keys."""
        declared = [key for keys in _each(sets, "properties") for key in keys]
        required = dict.fromkeys(key for keys in _each(sets, "required") for key in keys)
        regexes = self._key_patterns(sets)
        listed, allowed = self._key_names(self._terms(_each(sets, "propertyNames")))

        def value(key: str | None, matched: tuple[str, ...]) -> Union:
            schemas = []
            for s in sets:
                found = [v for p, v in s.get("patternProperties", {}).items() if p in matched]
                found += [s["properties"][key]] if key in s.get("properties", ()) else []
                # A key that matches a pattern that was let go must not count as additional.
                known = s.get("patternProperties", {}).keys() <= set(regexes)
                schemas += found or [s.get("additionalProperties", True) if known else True]
            return self._value(schemas)

        keys = [*declared, *required, *(listed or ())]
        named = _matching(keys, allowed) if listed is None else listed
        matchers = {p: patterns.matcher(patterns.terminal(p)) for p in regexes}
        values = {
            key: value(key, tuple(p for p in regexes if matchers[p](key)))
            if key in named
            else self._value([False])
            for key in keys
        }
        closed = listed is not None or (
            arguments
            and _each(sets, "properties")
            and required.keys() <= set(declared)
            and not _each(sets, "additionalProperties") + _each(sets, "patternProperties")
        )
        others = []
        for count in range(0 if closed else len(regexes) + 1):
            for matched in combinations(regexes, count):
                terms = ["~" * (p not in matched) + patterns.terminal(p) for p in regexes]
                others.append((" & ".join(allowed + terms) or None, value(None, matched)))
        return Object(
            {key: value for key, value in values.items() if key in required},
            {key: value for key, value in values.items() if key not in required},
            others,
            *_bounds(sets, "Properties"),
        )

    def _key_patterns(self, sets: list[Json]) -> list[str]:
        regexes = list(dict.fromkeys(p for ps in _each(sets, "patternProperties") for p in ps))
        if len(regexes) > MAX_KEY_PATTERNS:
            self._let_go("patternProperties", f"an object may have {MAX_KEY_PATTERNS} of them")
            return []
        return [regex for regex in regexes if self._fits_keys("patternProperties", regex)]

    def _fits_keys(self, keyword: str, regex: str) -> bool:
        problem = _problem(_json({"pattern": regex})) if keyword == "patternProperties" else ""
        problem = problem or _problem(f"KEY\nKEY: {patterns.terminal(regex)}")
        if problem:
            self._let_go(keyword, problem)
        return not problem

    def _key_names(self, terms: _Terms) -> tuple[dict[str, None] | None, list[str]]:
        """What `propertyNames` allows: a list of keys if it has one, and terminals to match."""
        listed, terminals = None, []
        for term in terms:
            if isinstance(term, list):
                branches = [self._terms([branch]) for branch in term]
                flat = all(isinstance(t, dict) for ts in branches for t in ts)
                lists = [self._key_names(ts)[0] for ts in branches] if flat else [None]
                if None in lists:
                    self._let_go("propertyNames", "only lists of names can be its alternatives")
                    continue
                term = {"enum": [key for keys in lists for key in keys or ()]}
            if "enum" in term:
                keys = [key for key in term["enum"] if isinstance(key, str)]
                listed = dict.fromkeys(key for key in keys if listed is None or key in listed)
            for regex in term.get("pattern"), _uuid(term.get("format", "")):
                if regex and self._fits_keys("propertyNames", regex):
                    terminals.append(patterns.terminal(regex))
            name = "" if "pattern" in term else term.get("format", "")
            if name and not _uuid(name) and not _problem(_json({"format": name})):
                self._let_go("propertyNames", f"keys cannot have the format {name}")
            terminals += _lengths([term])
        return listed and _matching(list(listed), terminals), terminals

    def _scalars(self, sets: list[Json], types: set[str]) -> Iterator[Scalar]:
        kept: list[Json] = []
        lookaheads = []
        for s in sets:
            for keyword, value in s.items():
                if keyword not in _SCALAR_KEYWORDS:
                    continue
                if keyword == "format" and (regex := _uuid(value)):
                    keyword, value = "pattern", regex
                self._spend(len(value) if keyword == "enum" else 1)
                bound = isinstance(value, _NUMBER) and keyword != "multipleOf"
                widest = MAX_COUNT if keyword == "maxLength" else 2**63 - 1
                if bound and (value if "max" in keyword.lower() else -value) >= widest:
                    continue  # the range of a machine's type, which says nothing of the value
                plain = keyword == "enum" or (bound and isinstance(value, int))
                plain = plain or _wide_range([{keyword: value}])
                if plain or not (problem := _problem(_json({keyword: value}))):
                    kept.append({keyword: value})
                elif keyword == "format":
                    continue  # one that JSON Schema does not define is an annotation
                elif keyword == "pattern" and _has_terminal(value) and not _each(sets, "enum"):
                    lookaheads.append({keyword: value})
                elif (keyword, s.get("format")) != ("pattern", "duration"):  # Zod says it twice
                    self._let_go(keyword, problem)
        if lookaheads and "string" in types:
            regexes = [patterns.terminal(regex) for regex in _each(lookaheads + kept, "pattern")]
            text = " & ".join([patterns.UNESCAPED, *regexes, *_lengths(kept)])
            yield Scalar(f'"\\"" ({text}) "\\""', frozenset(["string"]), lookaheads + kept)
            types = types - {"string"}
        if len(kept) == 1 and "enum" in kept[0]:  # common, and much quicker to compile as text
            if values := [value for value in kept[0]["enum"] if type_of(value) in types]:
                rule = " | ".join(json.dumps(json.dumps(v, ensure_ascii=False)) for v in values)
                yield Scalar(rule, frozenset(map(type_of, values)), kept)
            return
        for values in _each(kept, "enum"):
            types = types & set(map(type_of, values))
        while types:
            rule = _json({"allOf": [{"type": sorted(types)}, *kept]})
            problem = "" if _wide_range(kept) else _problem(rule)
            if not problem:
                yield Scalar(rule, frozenset(types), kept)
            if not problem or "nsatisfiable" in problem:
                return
            self._let_go(next(iter(kept.pop())), problem)


def _each(sets: list[Json], keyword: str) -> list[Any]:
    return [keywords[keyword] for keywords in sets if keyword in keywords]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def _bounds(sets: list[Json], noun: str) -> tuple[int, float]:
    limits = [most for most in _each(sets, f"max{noun}") if most < MAX_COUNT]
    return max([0, *_each(sets, f"min{noun}")]), min([math.inf, *limits])


def _wide_range(sets: list[Json]) -> bool:
    """Whether there are only ordinary bounds, with room between them. Tools may hold thousands of
    such ranges, and asking llguidance about one takes three times as long as compiling it."""
    low, high = -math.inf, math.inf
    for keyword, value in (item for keywords in sets for item in keywords.items()):
        if type(value) not in _NUMBER or keyword == "multipleOf":
            return False
        if value and not 1e-3 <= abs(value) <= (1e5 if "Length" in keyword else 1e12):
            return False
        low, high = (low, min(high, value)) if "max" in keyword.lower() else (max(low, value), high)
    return low + 1 < high


def _lengths(sets: list[Json]) -> list[str]:
    least, most = _bounds(sets, "Length")
    limit = most if most < math.inf else ""
    return [f"/(?s:.{{{least},{limit}}})/"] if least or limit != "" else []


def _well_formed(keyword: str, value: Any) -> bool:
    if not isinstance(value, _KEYWORDS[keyword]):
        return False
    if keyword in ("type", "required"):
        names = _listed(value)
        return all(isinstance(n, str) and (keyword != "type" or n in _TYPES) for n in names)
    if _KEYWORDS[keyword] is int:
        return type(value) is int and 0 <= value < (MAX_COUNT if "min" in keyword else math.inf)
    return True


def _exactly(value: Any) -> Json:
    if isinstance(value, list):
        items = list(map(_exactly, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        keys = {"properties": {k: _exactly(v) for k, v in value.items()}, "required": list(value)}
        return keys | {"type": "object", "additionalProperties": False}
    return {"const": value}


def _uuid(name: str) -> str | None:
    """The pattern of the format `uuid`, or of pydantic's `uuid4` and its like."""
    if not (found := re.fullmatch(r"uuid([1-8])?", name)):
        return None
    x = "[0-9a-fA-F]"
    version, variant = (found[1], "[89abAB]") if found[1] else (x, x)
    return f"^{x}{{8}}-{x}{{4}}-{version}{x}{{3}}-{variant}{x}{{3}}-{x}{{12}}$"


def _matching(keys: list[str], terminals: list[str]) -> dict[str, None]:
    matches = patterns.matcher(" & ".join(terminals)) if keys and terminals else None
    return dict.fromkeys(key for key in keys if not matches or matches(key))


def _has_terminal(regex: str) -> bool:
    return not patterns.may_need_escapes(regex) and _is_terminal(regex)


def _is_terminal(regex: str) -> bool:
    return not _problem(f"TEXT\nTEXT: {patterns.terminal(regex)}")


def _json(schema: Json) -> str:
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _problem(rule: str) -> str:
    """Why llguidance refuses a rule, or nothing."""
    return (_remembered if len(rule) < 1000 else _validate)(rule)


def _validate(rule: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return cause_of(messages[0]) if failed else ""


_remembered = lru_cache(4096)(_validate)


def cause_of(error: str) -> str:
    """After the cause comes a numbered excerpt of our grammar, which is no help to a client."""
    return " ".join(re.sub(r"^at \d+\(\d+\): |\n *\d+ \|.*", "", error, flags=re.DOTALL).split())
