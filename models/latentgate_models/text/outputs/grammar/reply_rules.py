"""Writes a reply's format as Lark rules: its reasoning, its text's markers and its tool calls."""

from collections.abc import Iterator, Mapping
from functools import partial

from latentgate_models.text.outputs.formats.reply import (
    BARE_KEY,
    NAME,
    TAG,
    ArgumentList,
    Position,
    ReplyFormat,
    ToolCallFormat,
    ValueTags,
)
from latentgate_models.text.outputs.grammar import scalar_rules
from latentgate_models.text.outputs.grammar.arguments import Argument, options_of, shapes_of
from latentgate_models.text.outputs.grammar.literals import Literals
from latentgate_models.text.outputs.grammar.scalar_rules import ANYTHING, text
from latentgate_models.text.outputs.grammar.schema import Union
from latentgate_models.text.outputs.grammar.schema_rules import ObjectSyntax, ValueRules

BLANK = r"/[\n ]{1,3}/?"
NEWLINES = r"/\n{1,3}/?"


def start_rules(
    reply: ReplyFormat, position: Position, literals: Literals, answer: str | None, calls: bool
) -> str:
    """Reasoning is free, up to its first end. Then comes the rule `answer`, or else `calls`."""
    header = f"({literals.rule(reply.header)})?" if reply.header else ""
    options = [f"{BLANK} {header} {BLANK * bool(header)} calls"] if calls else []
    if answer and reply.text_starts and position != "text":
        options.append(f"{header} {BLANK} {literals.either(reply.text_starts)} {answer}")
    if answer:
        options.append(answer)
    rules = f"final: {' | '.join(options)}\n"
    if not reply.reasoning_end or position not in ("start", "reasoning"):
        return f"start: final\n{rules}"
    ways = list(enumerate(literals.until(ANYTHING, reply.reasoning_end)))
    rules += "".join(f"REASONING_{i}: {terminal}\n" for i, (terminal, _) in ways)
    reasoning = f"({' | '.join(f'REASONING_{i} {rest}' for i, (_, rest) in ways)}) {NEWLINES}"
    if position == "start":
        reasoning = f"({header} {BLANK} {literals.rule(reply.reasoning_start)} {reasoning})?"
    return f"start: {reasoning} final\n{rules}"


class CallRules:
    """The rule `calls`, from the first call's opening to the last one's closing."""

    def __init__(self, calls: ToolCallFormat, literals: Literals) -> None:
        self._format, self._literals = calls, literals
        self.values = ValueRules(calls.notation, "argument", literals)

    def write(self, tools: Mapping[str, Union], parallel: bool) -> str:
        """`tools` has each one's arguments."""
        calls, literals, listed = self._format, self._literals, self._format.argument_list
        options = []
        for name, value in tools.items():
            named = name if any(NAME in middle for middle in calls.middles) else ""
            middle = self.values.define("middle", literals.either(calls.middles, named))
            arguments = self._arguments(listed, value) if listed else self.values.add(value)
            options.append(f"{text(name)} {middle} {arguments}")
        more = f"({literals.either(calls.joints)} call)*" if calls.joints and parallel else ""
        openings = " | ".join(map(self._opening, calls.openings))
        return (
            f"calls: ({openings}) call {more} {literals.either(calls.closings)}\n"
            f"call: {' | '.join(options)}\n{self.values}"
        )

    def _opening(self, opening: str) -> str:
        """Models differ from their templates on a space between a marker and a list."""
        tag = TAG.match(opening)
        if tag and (rest := opening[tag.end() :].lstrip(" ")).startswith("["):
            return f'{self._literals.rule(tag[0])} " "? {self._literals.rule(rest)}'
        return self._literals.rule(opening)

    def _literal(self, literal: str) -> str:
        return self.values.define("literal", self._literals.rule(literal))

    def _arguments(self, listed: ArgumentList, value: Union) -> str:
        syntax = ObjectSyntax(
            opening=self._literal(listed.first),
            comma=self._literal(listed.separator),
            closing=self._literal(listed.last),
            empty=self._literal(listed.empty),
            keys=lambda keys: " | ".join(map(text, keys)),
            other_key=lambda pattern: f"/{BARE_KEY}/" + (f" & {pattern}" if pattern else ""),
            value=partial(self._value, listed),
        )
        return f"({' | '.join(self.values.object(shape, syntax) for shape in shapes_of(value))})"

    def _value(self, listed: ArgumentList, value: Union) -> str:
        ways = [
            f"{self._literal(tags.before)} {way}"
            for tags in listed.tags
            for way in self._tagged(listed, tags, value)
        ]
        return self.values.define("tagged", " | ".join(dict.fromkeys(ways)))

    def _tagged(self, listed: ArgumentList, tags: ValueTags, value: Union) -> Iterator[str]:
        """Each way to write `value` after `tags.before`, with `tags.after`."""
        argument = Argument(list(options_of(value)), tags.types)
        scalars, nested = argument.scalars, argument.nested
        types = tags.types - {"string"} if tags.verbatim else tags.types
        bodies = argument.strings if tags.verbatim else []
        if ANYTHING in bodies:
            bodies, scalars, nested = [ANYTHING], [], []
        elif bodies:
            apart = "".join(f" & ~({text(bracket)} {ANYTHING})" for bracket in argument.brackets)
            # The lexer cannot leave a string that begins with `null`, so that is read like one.
            words = (scalar_rules.words(scalar, self._format.notation, types) for scalar in scalars)
            bodies = [f"({body}{apart})" for body in bodies] + [f"({w})" for w in words if w]
        rules = [rule for scalar in scalars for rule in self.values.scalar(scalar, types)]
        for rule in [*rules, *map(self.values.option, nested)]:
            yield f"{self.values.define('untagged', rule)} {self._literal(tags.after)}"
        # Text that begins like a longer tag, such as CDATA's, is left to that one.
        longer = {t.before.removeprefix(tags.before) for t in listed.tags if t is not tags}
        taken = sorted(rest[0] for rest in longer - {t.before for t in listed.tags})
        for body in bodies:
            for terminal, rest in self._literals.until(body, tags.after, tags.followers):
                for sign in taken:
                    terminal = f"({terminal}) & ~({text(sign)} /[^\\/]/ {ANYTHING})"
                yield f"{self.values.define('TEXT', terminal)} {rest}"
