"""Holds a choice to a JSON schema, or to well-formed tool calls, token by token."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Json, ToolChoice
from latentgate_models.text.dialects import END_THINK, THINK, Dialect
from latentgate_models.text.vocabulary import Vocabulary

# One fixed layout, that of `json.dumps`: with free whitespace, a model can pad for ever.
LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
FRAGILE = "pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf".split()


@dataclass
class Constraint:
    """One choice's place in its grammar."""

    vocabulary: Vocabulary
    matcher: LLMatcher | None = None  # `None` while the text is free
    calls: LLMatcher | None = None  # takes over after a dialect's marker
    field: str = "response_format"

    def fork(self) -> "Constraint":
        matcher = self.matcher and self.matcher.deep_copy()
        return Constraint(self.vocabulary, matcher, self.calls, self.field)

    @property
    def complete(self) -> bool:
        return bool(self.matcher and self.matcher.is_stopped())

    def allowed(self) -> np.ndarray | None:
        if not self.matcher:
            return None
        bits = self.matcher.compute_bitmask()
        _check(self.matcher, self.field)
        return np.frombuffer(bits, np.int32)

    def accept(self, token: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token)
            _check(self.matcher, self.field)

    def begin_calls(self, text: str) -> bool:
        """`text` came with the marker, in one token. False if no call can start so."""
        assert self.calls and self.vocabulary.guide
        matcher, tokens = self.calls.deep_copy(), self.vocabulary.guide.greedy_tokenize(text)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return False
        self.matcher, self.field = matcher, "tools"
        return True


def constrain(
    vocabulary: Vocabulary,
    schema: Json | None,
    tools: list[Json],
    choice: ToolChoice,
    dialect: Dialect,
    thought: str | None,
) -> Constraint:
    """`thought` says whether reasoning, which stays free, is "open" or "possible" at the start."""
    constraint, options, rules = Constraint(vocabulary), [], ""
    if tools:
        rules = _call_rules(vocabulary, tools, choice, dialect)
        constraint.calls = _compile(vocabulary, f"start: calls\n{rules}", "tools")
    if tools and (choice.mode == "required" or schema is not None):
        options.append(f"{_literal(vocabulary, dialect.marker)} calls")
    if schema is not None and choice.mode != "required":
        options.append("document")
        rules += f"document: {_json(schema)}\n"
    if options:
        constraint.field = "response_format" if "document" in options else "tools"
        start = f"start: {_thinking(vocabulary, thought)} ({' | '.join(options)})\n"
        constraint.matcher = _compile(vocabulary, start + rules, constraint.field)
    return constraint


def _call_rules(
    vocabulary: Vocabulary, tools: list[Json], choice: ToolChoice, dialect: Dialect
) -> str:
    rules, calls = [], []
    for i, function in enumerate(tool["function"] for tool in tools):
        if choice.name in (None, function["name"]):
            rules.append(f"arguments_{i}: {_arguments(function)}\n")
            calls.append(f"{_literal(vocabulary, function['name'] + dialect.middle)} arguments_{i}")
    more = (
        f"({_literal(vocabulary, dialect.joint)} call)*"
        if dialect.joint and choice.parallel
        else ""
    )
    opening, closing = (_literal(vocabulary, text) for text in (dialect.opening, dialect.closing))
    space = '" "?' if dialect.marker else ""
    rules.append(f"call: {' | '.join(calls)}\n")
    return f"calls: {space} {opening} call {more} {closing}\n{''.join(rules)}"


def _arguments(function: Json) -> str:
    """As much of a tool's schema as can be enforced. One odd tool must not refuse a whole turn."""
    schema = function.get("parameters", {"properties": {}}) | {"type": "object"}
    names, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(names, dict)
        and isinstance(required, list)
        and all(str(n) in names for n in required)
    ):
        schema.setdefault("additionalProperties", False)
    for rule in _json(schema, lenient=True), _json(_loosened(schema), lenient=True):
        if not LLMatcher.validate_grammar_with_warnings(f"start: {rule}")[0]:
            return rule
    return _json({"type": "object"})


def _loosened(schema: Any) -> Any:
    """Without the keywords whose real uses llguidance most often refuses, such as a lookahead."""
    if isinstance(schema, list):
        return list(map(_loosened, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _loosened(value)
        for key, value in schema.items()
        if isinstance(value, dict) or (key not in FRAGILE and (key, value) != ("type", "any"))
    }


def _thinking(vocabulary: Vocabulary, thought: str | None) -> str:
    if not thought or END_THINK not in vocabulary.added:
        return ""
    rest = rf"/(?s:.*)/ {_literal(vocabulary, END_THINK)} /\n{{1,2}}/?"
    return rest if thought == "open" else f"({_literal(vocabulary, THINK)} {rest})?"


def _json(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": lenient}})


def _literal(vocabulary: Vocabulary, text: str) -> str:
    """Text in Lark's syntax, in which control tokens go by their ids."""
    terms = []
    for part in filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text)):
        token = vocabulary.added.get(part)
        control = (
            token is not None and vocabulary.guide and vocabulary.guide.is_special_token(token)
        )
        terms.append(f"<[{token}]>" if control else json.dumps(part, ensure_ascii=False))
    return " ".join(terms)


def _compile(vocabulary: Vocabulary, lark: str, field: str) -> LLMatcher:
    if not vocabulary.guide:
        raise RequestError(f"This model's tokenizer cannot enforce `{field}`: leave it out.", field)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(
        vocabulary.guide, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits
    )
    matcher.compute_bitmask()  # the first mask is the slow one, and copies inherit its work
    _check(matcher, field)
    return matcher


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        # After the cause comes a numbered excerpt of our grammar, which is no help to a client.
        cause = re.sub(r"^at \d+\(\d+\): |\n *\d+ \|.*", "", matcher.get_error(), flags=re.DOTALL)
        cause = " ".join(cause.split())
        raise RequestError(f"The schema in `{field}` cannot be enforced: {cause[:500]}", field)
