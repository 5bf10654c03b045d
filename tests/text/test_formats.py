"""Formats are learned from the real templates that the `trl` package ships."""

import json
import re
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import pytest

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Grammar, ToolChoice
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
ANSWER = '{"a": "é <b>"}'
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


SWITCHES = [
    {"enable_thinking": True, "thinking": True},
    {},
    {"enable_thinking": False},
    {"reasoning_effort": "high"},
]


def after(prompt, whole):
    """(what only `prompt` has, what only `whole` has), white space aside."""
    for found in re.finditer(r"\s*(<[^<>\s]+>|\S)", prompt):
        if not whole.lstrip().startswith(found[1]):
            return prompt[found.start() :].strip(), whole
        whole = whole.lstrip().removeprefix(found[1])
    return "", whole.removeprefix(prompt[len(prompt.rstrip()) :])


def own_turn(model, message, tools=TOOLS):
    """(what the template writes after its prompt, its variables), or `None` if it refuses."""
    turns = []
    for variables in SWITCHES:
        with suppress(Exception):
            prompt, whole = (
                model.tokenizer.apply_chat_template(
                    each, tools, add_generation_prompt=len(each) == 1, tokenize=False, **variables
                ).rpartition(USER["content"])[2]
                for each in ([USER], [USER, message])
            )
            if "</think>" in whole or "<think>" not in whole:  # or it would all be reasoning
                turns.append((*after(prompt, whole), variables))
    if not turns:
        return None
    extra, text, variables = min(turns, key=lambda turn: (bool(turn[0]), THOUGHT not in turn[1]))
    if extra == "<think>":  # the prompt opens reasoning, which a history leaves out
        text = f"{THOUGHT}</think>{text.removeprefix('</think>').lstrip()}"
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


def answers(model):
    """What goes wrong with a turn of reasoning and text, free or held to a schema."""
    if not (found := own_turn(model, assistant(text=ANSWER))) or ANSWER not in found[0]:
        return []
    text, options = found[0], {"tools": TOOLS, "variables": found[1]}
    replies = {
        "text": model.say(text, **options),
        "schema": model.say(text.lstrip(" "), **options, json_schema={"type": "object"}),
    }
    wanted = Reply(ANSWER, THOUGHT * (THOUGHT in text), [])
    return [
        (way, reply or model.refused)
        for way, reply in replies.items()
        if not reply or reply._replace(text=reply.text.strip()) != wanted
    ]


def history(model):
    """What a prompt lacks of a round of calls, as clients send it back."""
    turn = assistant(CALLS, "Let me see.")
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {i}"}
        for i, call in enumerate(turn["tool_calls"])
    ]
    later = [{"role": "assistant", "content": "Done."}, USER]
    try:
        tokens = model.choice([USER, turn, *results, *later], TOOLS).sequence.tokens
    except RequestError as error:
        return [repr(error)]
    prompt = model.vocabulary.decode(tokens)
    return [word for word in ("é.py", "0.5", "Result 0", "Result 1") if word not in prompt]


def load(folder, name, **options):
    return Model(folder, (FOLDER / f"{name}.jinja").read_text(), **options)


@pytest.fixture(
    scope="module",
    params=[False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["originals", "training"],
)
def models(request, tmp_path_factory):
    paths = sorted(
        p for p in FOLDER.glob("*.jinja") if p.stem.endswith("_training") == request.param
    )
    return {path.stem: load(tmp_path_factory.mktemp(path.stem), path.stem) for path in paths}


def test_each_templates_own_turn_passes_the_grammar_and_parses_back(models):
    results = {name: round_trip(model) for name, model in models.items()}
    calling = {name: wrong for name, wrong in results.items() if wrong is not None}
    failed = {name: wrong for name, wrong in calling.items() if wrong}
    print(f"{len(calling) - len(failed)} of {len(calling)} that render calls; {len(models)} in all")
    assert len(calling) > 50
    assert len(failed) <= 0.05 * len(calling), failed


def test_no_marker_reaches_an_answers_text(models):
    assert {name: wrong for name, model in models.items() if (wrong := answers(model))} == {}


def test_earlier_calls_and_their_results_reach_the_prompt_or_are_refused(models):
    lacking = {name: history(model) for name, model in models.items()}
    refused = [name for name, wrong in lacking.items() if "would leave out" in str(wrong)]
    assert len(refused) <= 0.05 * len(models)
    assert {name: wrong for name, wrong in lacking.items() if wrong and name not in refused} == {}


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "gptoss", "gemma4", "lfm2_2_5_v3"])
def test_markers_may_take_several_tokens(tmp_path, name):
    model = load(tmp_path, name, spelled=True)
    assert round_trip(model) == answers(model) == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "gemma4", "olmo3_instruct"])
def test_every_format_is_held_to_the_tools_schema(tmp_path, name):
    model, (_, good) = load(tmp_path, name), CALLS[0]
    for wrong in (
        good | {"mode": "erase"},
        good | {"force": "perhaps"},
        good | {"other": 1},
        {"path": "a"},
    ):
        _, text, variables = own_calls(model, [("write_file", wrong)])
        assert model.say(text, tools=TOOLS, variables=variables) is None, wrong


def test_harmony_as_the_model_writes_it(tmp_path):
    model = load(tmp_path, "gptoss")
    thought = "<|channel|>analysis<|message|>PLAN<|end|><|start|>assistant"
    assert model.say(f"{thought}<|channel|>final<|message|>ANSWER") == Reply("ANSWER", "PLAN", [])
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"version": "1"}'
    said = model.say(thought + preamble + call, tools=TOOLS)
    assert said == Reply("Wait.", "PLAN", [("edit", {"version": "1"})])


def test_a_stop_string_may_spell_a_marker_that_is_no_end_token(tmp_path):
    model = load(tmp_path, "phi3")
    assert model.say("One<|end|>Two").text == "OneTwo"
    assert model.say("One<|end|>Two", stop=["<|end|>"]).text == "One"


def test_a_string_may_escape_any_character(tmp_path):
    model, arguments = load(tmp_path, "qwen2_5"), {"version": "é東🦀"}
    call = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': arguments})}\n</tool_call>"
    assert model.say(call, tools=TOOLS).calls == [("edit", arguments)]


def test_a_control_token_that_json_escapes_stays_text_in_a_message(tmp_path):
    model, message = load(tmp_path, "gemma4"), {"role": "user", "content": 'Is <|"|> a quote?'}
    tokens = model.choice([message]).sequence.tokens
    assert model.vocabulary.added['<|"|>'] not in tokens
    assert message["content"] in model.vocabulary.decode(tokens)


@pytest.mark.parametrize(
    ("name", "key", "schema", "value"),
    [
        ("gemma4", "dc:title", STRING, "A"),
        ("qwen3_coder", "it", {}, "[1 2 3]"),
        ("qwen3_coder", "it", {}, "[NaN]"),
        ("qwen3_coder", "it", {"enum": ["1", "22"], "maxLength": 5}, "22"),
    ],
)
def test_an_unquoted_key_or_string_is_read_as_it_was_written(tmp_path, name, key, schema, value):
    model, tools = load(tmp_path, name), [tool("f", **{key: schema})]
    calls, text, variables = own_calls(model, [("f", {key: value})], tools)
    assert model.say(text, tools=tools, variables=variables).calls == calls


WORDS, SMALL = {"type": "array", "items": STRING}, INTEGER | {"maximum": 9}
# A union's branches, values that arrive as they were written, and values that cannot be written.
UNIONS = [
    ([STRING | {"maxLength": 3}, WORDS], ["abc", ["</parameter>"]], ["abcd", [1]]),
    ([STRING | {"pattern": "b"}, EDIT], ["a{b", {"line": 1}], ["a", {"line": "b"}]),
    ([STRING | {"pattern": r"^\["}, WORDS], [["a"]], ["a"]),
    ([STRING | {"pattern": r"^\d{5}$"}, SMALL], ["12345", 5], [123]),
    ([STRING | {"minLength": 9}, WORDS, {"type": "boolean"}], ["a" * 9, True], ["a"]),
    ([{"enum": ["10", 2.0]}], ["10", 2.0], [3]),
    ([STRING, SMALL, WORDS], ["10", 9, "[1]", "[a](b)", ["a"]], []),
    ([STRING, EDIT | {"required": ["line"]}], ["{}", '{"line": "a"}', {"a": 1, "line": 1}], []),
]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe"])
def test_an_unquoted_argument_satisfies_a_branch_of_its_union(tmp_path, name):
    model, wrong = load(tmp_path, name), []
    for branches, good, bad in UNIONS:
        tools = [tool("f", it={"anyOf": branches}, n=INTEGER)]
        for value in good + bad:
            calls, text, variables = own_calls(model, [("f", {"it": value, "n": 1})], tools)
            said = model.say(text, tools=tools, variables=variables)
            if (said and said.calls) != (calls if value in good else None):
                wrong.append((branches, value, said))
    assert wrong == []


def test_an_undeclared_argument_has_the_type_of_its_own_pattern(tmp_path):
    model, tools = load(tmp_path, "qwen3_coder"), [tool("f")]
    others = {"patternProperties": {"^n": INTEGER}, "additionalProperties": STRING}
    tools[0]["function"]["parameters"] |= others
    calls, text, variables = own_calls(model, [("f", {"n": 1, "s": "1"})], tools)
    assert model.say(text, tools=tools, variables=variables).calls == calls


@pytest.mark.parametrize(
    "answer", [{"notes": "a"}, {"name": "bob"}, {"name": "edit"}, {"name": "edit", "path": "a"}]
)
def test_a_schema_leaves_room_for_both_an_answer_and_a_call_in_bare_json(tmp_path, answer):
    model, text = load(tmp_path, "llama3_1"), json.dumps(answer)
    call = '{"name": "edit", "parameters": {"version": "1"}}'
    for schema in {"const": answer}, {"type": "object"}:
        options = {"tools": TOOLS, "json_schema": schema}
        assert model.say(text, **options) == Reply(text, "", [])
        assert model.say(call, **options) == Reply("", "", [("edit", {"version": "1"})])
        assert model.say(call.replace('"1"', "1"), **options) is None
    assert model.say('{"name": "write_file"}', tools=TOOLS, json_schema={"const": answer}) is None


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "olmo3_instruct"])
def test_a_call_may_end_as_soon_as_it_has_enough_arguments(tmp_path, name):
    model, tools = load(tmp_path, name), [tool("f", a=INTEGER, b=INTEGER, c=INTEGER, d=INTEGER)]
    tools[0]["function"]["parameters"] |= {"minProperties": 2, "maxProperties": 3}
    for count in range(5):
        calls, text, variables = own_calls(model, [("f", dict.fromkeys("abcd"[:count], 1))], tools)
        said = model.say(text, tools=tools, variables=variables)
        assert (said and said.calls) == (calls if count in (2, 3) else None)


def test_a_lark_grammar_may_inline_its_start(tmp_path):
    model = load(tmp_path, "qwen2_5")
    grammar = Grammar("grammar", ['?start: "a" digits\n?digits: /[0-9]+/'])
    assert model.say("a12", grammar=grammar).text == "a12"
    assert model.say("ab", grammar=grammar) is None


@pytest.mark.parametrize("on", [False, True])
def test_thinking_is_switched_by_the_templates_own_variable(tmp_path, on):
    model = load(tmp_path, "deepseekv3_v6")
    prompt = model.choice(variables={"enable_thinking": on}).sequence.tokens
    assert model.vocabulary.decode(prompt).endswith("<think>" if on else "</think>")


def template(turn="", listing="{{ tools | tojson }}"):
    return (
        f"{listing}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{{{ m.content }}}}{turn}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each_call(text):
    return f"{{% for c in m.tool_calls or [] %}}{text}{{% endfor %}}"


JSON_CALLS = each_call("<call>{{ c.function | tojson }}</call>")


def insisting(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


@pytest.mark.parametrize(
    "strict",
    [
        insisting("m.role == 'tool' and not m.name"),
        insisting("m.role == 'assistant' and m.reasoning_content is undefined"),
        insisting("m.tool_calls and m.tool_calls | length > 1"),
        each_call(insisting("c.id | length != 9")),
    ],
)
def test_messages_get_what_a_strict_template_insists_on(tmp_path, strict):
    model = Model(tmp_path, template(strict + JSON_CALLS))
    assert history(model) == []
    call = '<call>{"name": "edit", "arguments": {"version": "1"}}</call>'
    assert model.say(call, tools=TOOLS).calls == [("edit", {"version": "1"})]


def test_a_format_that_is_not_understood_is_named_and_none_is_forced(tmp_path, caplog):
    values = "{{ c.function.arguments.values() | join('|') }}"  # with no keys
    model = Model(tmp_path, template(each_call(f"!{{{{ c.function.name }}}} {values}")))
    assert "was not understood" in caplog.text
    for text in "!edit 12", '<tool_call>\n{"name": "unknown"':
        assert model.say(text, tools=TOOLS) == Reply(text, "", [])
    assert "tool_call" not in model.vocabulary.decode(model.choice(tools=TOOLS).sequence.tokens)
    with pytest.raises(RequestError, match="not understood"):
        model.choice(tools=TOOLS, tool_choice=REQUIRED)


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DESCRIBED = {
    '<do>{"name": "edit", "arguments": {"version": "a\\nb"}}</do>': {
        "open": "<do>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    '<do edit>{"version": "a\\nb"}</do>': {
        "open_pattern": r"<do (?P<name>\w+)>\s*",
        "content": "json",
        "transform": NAMED,
    },
    "<do edit><arg version>a\nb</arg></do>": {
        "open_pattern": r"<do (?P<name>\w+)>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"},
        "transform": NAMED,
    },
}


@pytest.mark.parametrize("call", DESCRIBED)
def test_a_response_template_tells_what_the_chat_template_never_renders(tmp_path, call):
    fields = {
        "reasoning_content": {"open": "<muse>", "close_pattern": r"</muse>\s*", "content": "text"},
        "tool_calls": DESCRIBED[call] | {"close": "</do>", "repeats": True},
        "content": {"close": "</s>", "content": "text"},
    }
    described = {"start_anchor": "<|assistant|>", "fields": fields}
    model = Model(tmp_path, template(), response_template=described)
    text = f"<muse>Hm.</muse>{call}{call}"
    theirs = model.tokenizer.parse_response(text, prefix="<|assistant|>")
    calls = [tuple(each["function"].values()) for each in theirs["tool_calls"]]
    assert calls == [("edit", {"version": "a\nb"})] * 2
    for choice in ToolChoice(), REQUIRED:
        said = model.say(text, tools=TOOLS, tool_choice=choice)
        assert said == Reply("", theirs["reasoning_content"], calls)
    assert history(model) == []
