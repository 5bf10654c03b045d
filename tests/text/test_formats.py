"""Formats are learned from the real templates that the `trl` package ships."""

import json
import os.path
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import ToolChoice
from tests.text.replies import USER, Model, Reply

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
REQUIRED = ToolChoice("required")


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


EDIT = {"type": "object", "properties": {"old": STRING, "line": INTEGER}}
TOOLS = [
    tool(
        "write_file",
        ["path", "content"],
        path=STRING,
        content=STRING,
        mode={"type": "string", "enum": ["append", "replace"]},
        force={"type": "boolean"},
        options={"type": "object"},
    ),
    tool(
        "edit",
        ["version"],
        version=STRING,
        edits={"type": "array", "items": EDIT},
        ratio={"type": "number"},
    ),
]
CALLS = [
    (
        "write_file",
        {
            "path": "東京/é.py",
            "content": 'if a < b:\n    print("it\'s \\ 🦀" + x)\n\nend',
            "force": True,
            "mode": "append",
            "options": {"tags": ["a b", "ü"], "depth": {"most": -2, "on": False, "by": None}},
        },
    ),
    ("edit", {"version": "12", "ratio": 0.5, "edits": [{"line": 3, "old": "a\nb"}, {}]}),
]
THOUGHT = "First é,\nthen {b}."


def assistant(calls=(), text="", as_text=False):
    listed = [
        {
            "id": f"abcdefgh{i}",
            "type": "function",
            "function": {
                "name": n,
                "arguments": json.dumps(a, ensure_ascii=False) if as_text else a,
            },
        }
        for i, (n, a) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "reasoning_content": THOUGHT}
    return message | {"tool_calls": listed} if calls else message


def own_turn(model, message, tools=TOOLS):
    """(what the template writes after its prompt, its variables), or `None` if it refuses."""
    turns = []
    for variables in {"enable_thinking": True, "thinking": True}, {}, {"enable_thinking": False}:
        try:
            prompt, whole = (
                model.tokenizer.apply_chat_template(
                    each, tools, add_generation_prompt=len(each) == 1, tokenize=False, **variables
                ).rpartition(USER["content"])[2]
                for each in ([USER], [USER, message])
            )
        except Exception:
            return None
        turns.append((not whole.startswith(prompt.rstrip()), prompt, whole, variables))
    differs, prompt, whole, variables = min(turns, key=lambda turn: turn[0])
    text = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
    if differs:  # the prompt has a marker of reasoning, which the template leaves out of a history
        text = whole[len(re.split(r"</?think>|<\|channel>", prompt)[0]) :].removeprefix("</think>")
        text = f"{THOUGHT}</think>{text}" if prompt.rstrip().endswith("<think>") else text
    for end in model.ends:
        text = text.partition(end)[0]
    return text, variables


def own_calls(model, calls, tools=TOOLS):
    """As many of `calls` as the template renders in one turn, with that turn."""
    for count in len(calls), 1:
        for as_text in False, True:
            turn = own_turn(model, assistant(calls[:count], as_text=as_text), tools)
            if turn and all(name in turn[0] for name, _ in calls[:count]):
                return calls[:count], *turn
    return None


def round_trip(model):
    """`None` for a template that renders no calls, or else what went wrong."""
    if not (found := own_calls(model, CALLS)):
        return None
    calls, text, variables = found
    wanted = Reply("", THOUGHT * (THOUGHT in text), calls)
    options = {"tools": TOOLS, "variables": variables}
    try:
        replies = {
            "auto": model.say(text, **options),
            "required": model.say(text, **options, tool_choice=REQUIRED),
            "whole": model.parse(text, **options),
        }
    except (RequestError, ValueError) as error:
        return [repr(error)]
    return [(way, reply or model.refused) for way, reply in replies.items() if reply != wanted]


def load(folder, name, **options):
    return Model(folder, (FOLDER / f"{name}.jinja").read_text(), **options)


@pytest.mark.parametrize(
    "training", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["originals", "training"]
)
def test_each_templates_own_turn_passes_the_grammar_and_parses_back(tmp_path, training):
    names = [p.stem for p in FOLDER.glob("*.jinja") if p.stem.endswith("_training") == training]
    results = {name: round_trip(load(tmp_path / name, name)) for name in sorted(names)}
    calling = {name: wrong for name, wrong in results.items() if wrong is not None}
    failed = {name: wrong for name, wrong in calling.items() if wrong}
    print(f"{len(calling) - len(failed)} of {len(calling)} that render calls; {len(names)} in all")
    assert len(calling) > 50
    assert len(failed) <= 0.05 * len(calling), failed
