"""A format's fixed text in Lark, where a control token is not its text but goes by its id."""

import re
from collections.abc import Iterable

from latentgate_models.text.outputs.formats.reply import NAME, PLACEHOLDERS
from latentgate_models.text.outputs.grammar.scalar_rules import ANYTHING, text


class Literals:
    def __init__(self, controls: dict[str, int]) -> None:
        """`controls` has the id of each control token that the format uses."""
        self._controls = controls
        longest_first = [*sorted(controls, key=len, reverse=True), *PLACEHOLDERS]
        self._signs = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def split(self, literal: str) -> list[str | int]:
        return [self._controls.get(part, part) for part in self._signs.split(literal) if part]

    def rule(self, literal: str, name: str = "") -> str:
        """Each character is a lexeme, since llguidance's lexer never backs out of a longer one."""
        terms = []
        for part in self.split(literal):
            if isinstance(part, int):
                terms.append(f"<[{part}]>")
            elif part in PLACEHOLDERS:
                terms.append(text(name) if part == NAME and name else f"/{PLACEHOLDERS[part]}/")
            else:
                terms += map(text, part)
        return " ".join(terms) or '""'

    def either(self, literals: Iterable[str], name: str = "") -> str:
        return f"({' | '.join(self.rule(literal, name) for literal in literals)})"

    def until(self, body: str, end: str, followers: str = "") -> list[tuple[str, str]]:
        """Ways to write the terminal `body`, and then the first `end`: a terminal, and a rule."""
        bare = end.lstrip()
        if blank := end.removesuffix(bare):  # a model that omits it must not be left in the string
            body = body if body == ANYTHING else f"{body} {text(blank)}"
        if followers:
            ends = " | ".join(text(bare + follower) for follower in followers)
            return [(f"({body} {text(bare)}) & ~({ANYTHING} ({ends}) {ANYTHING})", "")]
        ways = [(f"({body} {text(bare)}) & ~({ANYTHING} {text(bare)} /(?s:.+)/)", "")]
        parts = self.split(bare)
        if any(isinstance(part, int) for part in parts):
            lead = parts[0] if isinstance(parts[0], str) else ""
            before = f"(({body}) & ~({ANYTHING} {text(bare)} {ANYTHING}))"
            ways.append((f"{before} {text(lead) * bool(lead)}", self.rule(bare.removeprefix(lead))))
        return ways
