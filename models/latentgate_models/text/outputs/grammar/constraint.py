"""Holds a choice to a schema, a grammar or well-formed tool calls, token by token."""

import dataclasses
from dataclasses import dataclass, replace
from functools import lru_cache
from time import thread_time
from typing import Literal

import numpy as np
from llguidance import LLMatcher

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Grammar, Json, TextRequest
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.formats.reply import Position, ReplyFormat
from latentgate_models.text.outputs.grammar import free_form, unique_keys
from latentgate_models.text.outputs.grammar.literals import Literals
from latentgate_models.text.outputs.grammar.mask_budget import MaskBudget
from latentgate_models.text.outputs.grammar.reply_rules import CallRules, start_rules
from latentgate_models.text.outputs.grammar.schema import (
    LIMITS,
    SchemaError,
    Union,
    cause_of,
    read_parameters,
    read_schema,
)
from latentgate_models.text.outputs.grammar.schema_rules import ValueRules
from latentgate_models.text.outputs.value_parser import OpenKey

NO_PARAMETERS: Json = {"properties": {}}
UNKNOWN_FORMAT = (
    "This model's format for tool calls was not understood, so a call cannot be required. Use "
    "`tool_choice: auto` and read the call from `content`, or serve it with --chat-template."
)


@dataclass
class Constraint:
    """One choice's place in its grammar."""

    vocabulary: Vocabulary
    literals: Literals
    budget: MaskBudget
    answer: Literal["json", "text"] | None = None  # what a grammar holds the reply's text to
    tools: dict[str, Union] = dataclasses.field(default_factory=dict)  # that may be called
    untracked_keys: frozenset[str] = frozenset()
    matcher: LLMatcher | None = None  # `None` while the text is free
    calls: LLMatcher | None = None  # takes over once a call has begun
    # Where a call has no marker, it may begin as an answer does, and one lexer cannot follow both.
    # So this matcher of a reply with calls runs beside `matcher` until a token tells them apart.
    alternative: LLMatcher | None = None
    field: str = "tools"

    def fork(self) -> "Constraint":
        matcher, alternative = (m and m.deep_copy() for m in (self.matcher, self.alternative))
        return replace(self, matcher=matcher, alternative=alternative)

    @property
    def complete(self) -> bool:
        return bool(self.matcher and self.matcher.is_stopped())

    def allowed(self, key: OpenKey | None, pending: bytes) -> np.ndarray | None:
        """`pending` is the start of a character, which `key` does not hold yet."""
        if not self.matcher:
            return None
        began = thread_time()
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.int32)
        _check(self.matcher, self.field)
        if self.alternative:
            mask = mask | np.frombuffer(self.alternative.compute_bitmask(), np.int32)
            _check(self.alternative, "tools")
        if key:
            mask = self._without_repeats(mask, key, pending)
        self.budget.spend(thread_time() - began, self.field)
        return mask

    def _without_repeats(self, mask: np.ndarray, key: OpenKey, pending: bytes) -> np.ndarray:
        repeats = unique_keys.forbidden(
            self.vocabulary, key, pending, self.untracked_keys, self._admits
        )
        if not (listed := [token for token in repeats if mask[token >> 5] >> (token & 31) & 1]):
            return mask
        tokens = np.array(listed, np.int32)
        mask = mask.copy()
        np.bitwise_and.at(mask, tokens >> 5, ~(1 << (tokens & 31)))
        if not mask.any():
            raise _refusal(self.field, "the model began a key that can only repeat another")
        return mask

    def _admits(self, text: bytes) -> bool:
        assert self.matcher
        tokens = self._tokens(text)
        return self.matcher.validate_tokens(tokens) == len(tokens)

    def _tokens(self, text: bytes) -> list[int]:
        guide, tokens = self.vocabulary.guide, list[int]()
        assert guide
        for part in self.literals.split(text.decode(errors="surrogateescape")):
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += guide.tokenize_bytes(part.encode(errors="surrogateescape"))
        return tokens

    def accept(self, token: int) -> None:
        if self.matcher and self.alternative:
            if not self.matcher.validate_tokens([token]):
                self.matcher, self.alternative = self.alternative, None
            elif not self.alternative.try_consume_tokens([token]):
                self.alternative = None
        if self.matcher:
            self.matcher.consume_token(token)
            _check(self.matcher, self.field)

    def begin_calls(self, text: str) -> bool:
        """`text` is the reply so far, from a trigger on. False if no call can start so."""
        assert self.calls
        matcher, tokens = self.calls.deep_copy(), self._tokens(text.encode())
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return False
        self.matcher, self.alternative, self.field = matcher, None, "tools"
        return True


def constrain(
    vocabulary: Vocabulary,
    request: TextRequest,
    tools: list[Json],
    reply: ReplyFormat,
    position: Position,
) -> Constraint:
    literals, choice = _literals(vocabulary, reply), request.tool_choice
    constraint = Constraint(vocabulary, literals, MaskBudget(vocabulary.size))
    rules, required = "", choice.mode == "required"
    if required and not reply.calls:
        raise RequestError(UNKNOWN_FORMAT, "tool_choice")
    names = [choice.name] if choice.name else choice.allowed
    arguments = {
        function["name"]: read_parameters(function.get("parameters", NO_PARAMETERS))
        for function in (tool["function"] for tool in tools)
        if names is None or function["name"] in names
    }
    if arguments and reply.calls:
        calls = CallRules(reply.calls, literals)
        rules = calls.write(arguments, choice.parallel)
        constraint.tools = arguments
        constraint.untracked_keys |= calls.values.untracked_keys
        constraint.calls = _compile(vocabulary, f"start: calls\n{rules}", None, "tools")
    answer, grammar = None, None if required else request.grammar
    try:
        if grammar:
            answer, constraint.answer = free_form.RULE, "text"
            constraint.field = "structured_outputs"
        elif request.json_schema is not None and not required:
            constraint.answer, constraint.field = "json", "response_format"
            answer = (values := ValueRules()).add(read_schema(request.json_schema))
            rules += str(values)
            constraint.untracked_keys |= values.untracked_keys
        may_call = bool(constraint.calls) and (required or position != "text")
        if answer and may_call and reply.triggers(arguments).first and not reply.text_starts:
            start = start_rules(reply, position, literals, None, True)
            constraint.alternative = _compile(vocabulary, rules + start, None, "tools")
            may_call = False
        if answer or required:
            rules += start_rules(reply, position, literals, answer, may_call)
            constraint.matcher = _compile(vocabulary, rules, grammar, constraint.field)
    except SchemaError as error:
        raise _refusal(constraint.field, str(error)) from None
    return constraint


@lru_cache(8)
def _literals(vocabulary: Vocabulary, reply: ReplyFormat) -> Literals:
    guide, markup = vocabulary.guide, reply.markup(with_calls=True)
    used = {text: token for text, token in vocabulary.added.items() if text in markup}
    return Literals(
        {t: token for t, token in used.items() if guide and guide.is_special_token(token)}
    )


def _compile(vocabulary: Vocabulary, lark: str, grammar: Grammar | None, field: str) -> LLMatcher:
    if not vocabulary.guide:
        raise RequestError(f"This model's tokenizer cannot enforce `{field}`: leave it out.", field)
    whole = free_form.with_free_form(lark, grammar)
    matcher = LLMatcher(vocabulary.guide, whole, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # the first mask is the slow one, and copies inherit its work
    _check(matcher, field)
    return matcher


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise _refusal(field, cause_of(matcher.get_error()))


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(f"The schema in `{field}` cannot be enforced: {cause[:500]}", field)
