"""Holds a choice to a JSON schema, or to well-formed tool calls, token by token."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Json, ToolChoice
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.grammar.mask_budget import MaskBudget
from latentgate_models.text.outputs.grammar.schema import (
    LIMITS,
    SchemaError,
    cause_of,
    read_parameters,
    read_schema,
)
from latentgate_models.text.outputs.grammar.schema_rules import JsonRules
from latentgate_models.text.outputs.grammar.unique_keys import UniqueKeys
from latentgate_models.text.outputs.tool_parser import END_THINK, THINK, ToolCallFormat

NO_PARAMETERS: Json = {"properties": {}}


@dataclass
class Constraint:
    """One choice's place in its grammar."""

    vocabulary: Vocabulary
    keys: UniqueKeys
    budget: MaskBudget
    matcher: LLMatcher | None = None  # `None` while the text is free
    calls: LLMatcher | None = None  # takes over after a format's marker
    field: str = "response_format"

    def fork(self) -> "Constraint":
        matcher = self.matcher and self.matcher.deep_copy()
        return replace(self, keys=self.keys.fork(), matcher=matcher)

    @property
    def complete(self) -> bool:
        return bool(self.matcher and self.matcher.is_stopped())

    def allowed(self) -> np.ndarray | None:
        if not self.matcher:
            return None
        with self.budget.one_mask(self.field):
            mask = np.frombuffer(self.matcher.compute_bitmask(), np.int32)
            _check(self.matcher, self.field)
            forbidden = list(self.keys.forbidden(self.vocabulary, self._admits))
        if forbidden:
            mask, tokens = mask.copy(), np.array(forbidden, np.int32)
            np.bitwise_and.at(mask, tokens >> 5, ~(1 << (tokens & 31)))
            if not mask.any():
                raise _refusal(self.field, "the model began a key that can only repeat another")
        return mask

    def _admits(self, text: bytes) -> bool:
        assert self.matcher and self.vocabulary.guide
        tokens = self.vocabulary.guide.tokenize_bytes(text)
        return self.matcher.validate_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token)
            _check(self.matcher, self.field)
            self.keys.feed(self.vocabulary.pieces[token])

    def begin_calls(self, text: str) -> bool:
        """`text` came with the marker, in one token. False if no call can start so."""
        assert self.calls and self.vocabulary.guide
        matcher, tokens = self.calls.deep_copy(), self.vocabulary.guide.greedy_tokenize(text)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return False
        self.matcher, self.field = matcher, "tools"
        self.keys = UniqueKeys(self.keys.untracked)
        self.keys.feed(text.encode())
        return True


def constrain(
    vocabulary: Vocabulary,
    schema: Json | None,
    tools: list[Json],
    choice: ToolChoice,
    call_format: ToolCallFormat,
    reasoning_state: str | None,
) -> Constraint:
    """`reasoning_state` says whether reasoning, left free, is "open" or "possible" at first."""
    values, options, rules = JsonRules(), [], ""
    start = {"open": THINK.encode(), "possible": b""}[reasoning_state] if reasoning_state else None
    constraint = Constraint(
        vocabulary, UniqueKeys(values.untracked_keys, start), MaskBudget(vocabulary.size)
    )
    if tools:
        rules = _call_rules(vocabulary, tools, choice, call_format, values)
        constraint.calls = _compile(vocabulary, f"start: calls\n{rules}{values}", "tools")
    if tools and (choice.mode == "required" or schema is not None):
        options.append(f"{_literal(vocabulary, call_format.marker)} calls")
        constraint.field = "tools"
    if schema is not None and choice.mode != "required":
        constraint.field = "response_format"
        try:
            options.append(values.add(read_schema(schema)))
        except SchemaError as error:
            raise _refusal(constraint.field, str(error)) from None
    if options:
        rules += _start_rules(vocabulary, reasoning_state, " | ".join(options))
        constraint.matcher = _compile(vocabulary, f"{rules}{values}", constraint.field)
    return constraint


def _call_rules(
    vocabulary: Vocabulary,
    tools: list[Json],
    choice: ToolChoice,
    call_format: ToolCallFormat,
    values: JsonRules,
) -> str:
    calls = []
    for function in (tool["function"] for tool in tools):
        if choice.name in (None, function["name"]):
            parameters = function.get("parameters", NO_PARAMETERS)
            arguments = values.add(read_parameters(parameters))
            calls.append(
                f"{_literal(vocabulary, function['name'] + call_format.middle)} {arguments}"
            )
    more = (
        f"({_literal(vocabulary, call_format.joint)} call)*"
        if call_format.joint and choice.parallel
        else ""
    )
    opening, closing = (
        _literal(vocabulary, text) for text in (call_format.opening, call_format.closing)
    )
    space = '" "?' if call_format.marker else ""
    return f"calls: {space} {opening} call {more} {closing}\ncall: {' | '.join(calls)}\n"


def _start_rules(vocabulary: Vocabulary, reasoning_state: str | None, answer: str) -> str:
    """Reasoning ends at the first `</think>`, be that one control token or spelled in several."""
    if not reasoning_state:
        return f"start: {answer}\n"
    end = _literal(vocabulary, END_THINK)
    ended = f"(spelled | /(?s:.*)/ {end})" if end.startswith("<[") else "spelled"
    reasoning = rf"{ended} /\n{{1,2}}/?"
    if reasoning_state == "possible":
        reasoning = f"({_literal(vocabulary, THINK)} {reasoning})?"
    return f'start: {reasoning} ({answer})\nspelled[lazy]: /(?s:.*)/ "{END_THINK}"\n'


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
    matcher = LLMatcher(
        vocabulary.guide, LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS
    )
    matcher.compute_bitmask()  # the first mask is the slow one, and copies inherit its work
    _check(matcher, field)
    return matcher


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise _refusal(field, cause_of(matcher.get_error()))


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(f"The schema in `{field}` cannot be enforced: {cause[:500]}", field)
