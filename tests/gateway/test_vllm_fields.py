"""The fields that vLLM adds to OpenAI's, through the `openai` client, with the tokens forced."""

import json
import re

import openai
import pytest

from tests.gateway.test_forced import FIRST, PARIS, SECOND, TOOLS, Model, summary
from tests.parrot import CONTEXT, CUE

THINKING = "<think>", "Hm, 1 or 2.", "</think>", "\n\n"


@pytest.fixture(scope="module")
def model(module_cluster):
    model = Model(None, module_cluster.folder / "model", "qwen")
    arguments = "--model", model.name, "--served-model-name", "parrot"
    model.server, model.name = module_cluster.serve(*arguments, module="tests.scripted"), "parrot"
    return model


def test_a_served_name_is_the_only_one_that_clients_see(model, module_cluster):
    client = model.server.openai
    assert [each.id for each in client.models.list()] == ["parrot"]
    assert (
        client.chat.completions.create(model="parrot", messages=model.messages()).model == "parrot"
    )
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model=str(module_cluster.folder / "model"), prompt="Hi")


def test_a_final_message_is_continued(model):
    more = {"continue_final_message": True}
    messages = [*model.messages("The", " sky", " is", " blue."), {"role": "assistant"}]
    messages[1]["content"] = "Well: "
    assert model.prompt(messages=messages, **more)["prompt"].endswith("\nassistant: Well: ")
    # The parrot begins at its cue, which only the template's own prompt has.
    messages[1]["content"] = "<think>The sky"
    messages[0] = model.messages("<think>", "The", " sky", " is.", "</think>", "Blue.")[0]
    assert summary(model.chat(messages, extra_body=more))[:2] == ("Blue.", " is.")


@pytest.mark.parametrize(
    ("form", "fitting", "pattern"),
    [
        ({"regex": r"^\d{3}/(é|[a-c]){2}$"}, "123/éa", r"[0-9]{3}/[éa-c]{2}"),
        ({"choice": ["yes", 'yes "sir"', "東京"]}, 'yes "sir"', 'yes|yes "sir"|東京'),
        ({"grammar": 'root ::= "(" root ")" | [0-9]'}, "((7))", r"\(*\d\)*"),
        ({"grammar": 'start: "SELECT " NAME\nNAME: "a" | "b"'}, "SELECT b", "SELECT [ab]"),
        ({"json": {"enum": [[1], "x"]}}, "[1]", r'\[1\]|"x"'),
        ({"json": json.dumps({"enum": [5, 6]})}, "6", "[56]"),
    ],
)
def test_structured_outputs(model, form, fitting, pattern):
    more = {"extra_body": {"structured_outputs": form}}
    assert model.complete(fitting, **more).text == fitting
    reply = model.chat(model.messages(*THINKING, fitting), **more)
    assert summary(reply) == (fitting, "Hm, 1 or 2.", [], "stop")
    held = model.complete("No", then="1", **more)
    assert re.fullmatch(pattern, held.text)
    assert held.finish_reason == "stop"


@pytest.mark.parametrize(("mode", "count"), [("auto", 0), ("required", 1)])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(model, mode, count):
    def reply(*pieces):
        return summary(model.chat(model.messages(*pieces), tools=TOOLS, tool_choice=choice))

    allowed = [{"type": "function", "function": {"name": "weather_now"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
    assert reply("No.")[2] == [("weather_now", "{}")] * count
    assert reply(f"<tool_call>\n{SECOND}\n</tool_call>")[2] == [("weather_now", "{}")]
    assert reply(f"<tool_call>\n{FIRST}\n</tool_call>")[2] == [("weather_now", "{}")]
    allowed.append(TOOLS[0])
    assert reply(f"<tool_call>\n{FIRST}\n</tool_call>")[2] == [("weather", PARIS)]
    body = {"messages": model.messages(), "tools": TOOLS}
    assert model.prompt(**body, tool_choice=choice) == model.prompt(**body)


@pytest.mark.parametrize(("keep", "kept"), [(5, 5), (-1, CONTEXT - 9), (CONTEXT - 9, CONTEXT - 9)])
def test_a_truncated_prompt_keeps_its_end(model, keep, kept):
    prompt, more = list(range(100, 100 + 2 * CONTEXT)), {"return_token_ids": True}
    reply = model.server.openai.completions.create(
        model="parrot",
        prompt=prompt,
        max_tokens=9,
        extra_body=more | {"truncate_prompt_tokens": keep},
    )
    assert (reply.choices[0].prompt_token_ids, reply.usage.prompt_tokens) == (prompt[-kept:], kept)


def test_token_ids_of_a_chat(model):
    pieces = *THINKING, "🦀", "<|im_start|>"
    said = [t for p in pieces for t in model.tokenizer.encode(p, add_special_tokens=False)]
    said.append(model.tokenizer.eos_token_id)
    messages = model.messages(*pieces)
    options = {"model": "parrot", "messages": messages, "extra_body": {"return_token_ids": True}}
    create = model.server.openai.chat.completions.create
    whole, chunks = create(**options, n=2), list(create(**options, n=2, stream=True))
    prompt = model.prompt(messages=messages)["tokens"]
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert choice.token_ids == [token for each in own for token in each.token_ids] == said
        assert own[0].delta.role == "assistant"
    assert "prompt_token_ids" not in create(model="parrot", messages=messages).model_extra


def test_token_ids_of_each_completion(model):
    prompts = [model.say(text) + CUE for text in ("a", "b")]
    options = {"model": "parrot", "prompt": prompts, "extra_body": {"return_token_ids": True}}
    create, encode = model.server.openai.completions.create, model.tokenizer.encode
    chunks = [chunk.choices[0] for chunk in create(**options, stream=True)]
    for choice, prompt in zip(create(**options).choices, prompts, strict=True):
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert choice.prompt_token_ids == own[0].prompt_token_ids == encode(prompt)
        assert choice.token_ids == [token for chunk in own for token in chunk.token_ids]
        assert model.tokenizer.decode(choice.token_ids) == choice.text + "<|im_end|>"


CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]}
CONTINUE = {"continue_final_message": True}


def allowed(*names):
    tools = [{"function": {"name": name}} for name in names]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
    return {"tools": TOOLS, "tool_choice": choice}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (CONTINUE | {"add_generation_prompt": True}, "continue_final_message", "only one"),
        (CONTINUE | {"messages": [CALLED]}, "continue_final_message", "results"),
        (CONTINUE | allowed("weather"), "tool_choice", "continued"),
        (allowed("other"), "tool_choice", "weather_now"),
        (allowed(), "tool_choice", "needs `tools`"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "truncation_side", "start"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "20"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "only one"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs", "unclosed"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "structured_outputs", "look-around"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "structured_outputs", "limit"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs", "missing"),
        ({"structured_outputs": {"grammar": "start: ((("}}, "structured_outputs", "enforced"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "EOF"),
        (
            {"structured_outputs": {"structural_tag": "{}"}},
            "structured_outputs.structural_tag",
            "`tools`",
        ),
    ],
)
def test_bad_input_names_its_field(model, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        model.chat(model.messages("Hi"), extra_body=fields)
    assert caught.value.param == param
    assert words in caught.value.message
