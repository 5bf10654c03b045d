"""A schema's `pattern` as a Lark terminal, for where llguidance's `%json` cannot serve.

That is in keys, which must also differ from other keys, and in patterns that begin with lookaheads,
as those of Zod's e-mail addresses and pydantic's decimals do.
"""

import re
from collections.abc import Callable
from itertools import accumulate

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

UNESCAPED = r'/[^"\\\x00-\x1f]*/'  # text that JSON writes as it is
_ANYTHING = "(?s:.*)"
_BYTES = LLTokenizer("byte")
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?[=!]|.", re.DOTALL)
_MAY_NEED_ESCAPE = re.compile(r'\.$|\[\^|.*("|\\[\\sSWDnrtfvxupP0]|[ !A-Z]-[~\]-z])', re.DOTALL)


def terminal(pattern: str) -> str:
    """Matches a whole text if `pattern` is found in it."""
    return _alternatives(_ATOM.findall(pattern), anchored=False)


def matcher(expression: str) -> Callable[[str], bool]:
    """Tells whether a whole text matches a terminal or a `%json` rule. By llguidance, since a
    client's pattern could keep `re` backtracking for ever."""
    name = "whole" if expression.startswith("%json") else "WHOLE"
    compiled = LLMatcher(_BYTES, f"start: {name}\n{name}: {expression}", log_level=0)

    def matches(text: str) -> bool:
        tokens = [*text.encode(errors="surrogatepass"), _BYTES.eos_token]
        return compiled.validate_tokens(tokens) == len(tokens)

    return matches


def may_need_escapes(pattern: str) -> bool:
    """Whether `UNESCAPED` could leave out a text that `pattern` matches."""
    for atoms in _split(_ATOM.findall(pattern)):
        if atoms[:1] != ["^"] or atoms[-1] != "$":
            return True
        if any(map(_MAY_NEED_ESCAPE.match, _lookaheads(atoms[1:])[1])):
            return True
    return False


def _alternatives(atoms: list[str], anchored: bool) -> str:
    return f"({' | '.join(_sequence(option, anchored) for option in _split(atoms))})"


def _sequence(atoms: list[str], anchored: bool) -> str:
    if atoms[:1] == ["^"]:
        atoms, anchored = atoms[1:], True
    terms, atoms = _lookaheads(atoms) if anchored else ([], atoms)
    atoms = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, _ANYTHING]
    regex = regex_to_lark(("" if anchored else _ANYTHING) + "".join(atoms), "dw")
    return " & ".join([f"/{regex}/" if regex else '""', *terms])


def _lookaheads(atoms: list[str]) -> tuple[list[str], list[str]]:
    """The terminals of the lookaheads that `atoms` begins with, and the atoms after them."""
    terms = []
    while atoms[:1] in (["(?="], ["(?!"]) and 0 in (depths := _depths(atoms)):
        end = depths.index(0)
        terms.append("~" * (atoms[0] == "(?!") + _alternatives(atoms[1:end], anchored=True))
        atoms = atoms[end + 1 :]
    return terms, atoms


def _split(atoms: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    for atom, depth in zip(atoms, _depths(atoms), strict=True):
        if atom == "|" and not depth:
            options.append([])
        else:
            options[-1].append(atom)
    return options


def _depths(atoms: list[str]) -> list[int]:
    return list(accumulate(atom.startswith("(") - (atom == ")") for atom in atoms))
