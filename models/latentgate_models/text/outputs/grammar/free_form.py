"""A regex, a list of choices or a client's own grammar, as Lark."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from latentgate_models.contract.text import Grammar
from latentgate_models.text.outputs.grammar.scalar_rules import text
from latentgate_models.text.outputs.grammar.schema import SchemaError

RULE = "@free_form"


def with_free_form(lark: str, grammar: Grammar | None) -> str:
    """All of a grammar for llguidance, in which `lark` refers to `grammar` as `RULE`."""
    grammars = [{"name": "reply", "lark_grammar": lark}]
    if grammar:
        grammars.append({"name": RULE[1:], "lark_grammar": _to_lark(grammar)})
    return json.dumps({"grammars": grammars})


def _to_lark(grammar: Grammar) -> str:
    first = grammar.options[0]
    if grammar.kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(text, grammar.options))}"
    if grammar.kind == "regex":
        return f"start: /{regex_to_lark(first, 'dw')}/"
    if re.search(r"(?m)^\s*\?start\s*:", first):  # Lark, which the converter would take for GBNF
        return first
    try:
        return any_to_lark(first)
    except Exception as error:  # the converter raises no narrower class
        raise SchemaError(f"it is neither Lark nor GBNF: {error}") from None
