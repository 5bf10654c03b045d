"""Each text field is honoured or refused, through the `openai` client, with the tokens forced."""

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tests.parrot import CUE, save_tokenizer, say
from tests.streams import text_of

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "clock"}}
BODIES = {
    CHAT: {"messages": [HI]},
    COMPLETE: {"prompt": "Hi"},
    "/tokenize": {"messages": [HI]},
    "/detokenize": {"tokens": [1, 100]},
}


@pytest.fixture(scope="module")
def tokenizer(module_cluster):
    tokenizer = save_tokenizer(module_cluster.folder / "model", "plain")
    tokenizer.chat_template = "[{{ enable_thinking }} {{ reasoning_effort }}]" + (
        tokenizer.chat_template
    )
    tokenizer.save_pretrained(module_cluster.folder / "model")
    return tokenizer


@pytest.fixture(scope="module")
def server(module_cluster, tokenizer):
    return module_cluster.serve("--model", module_cluster.folder / "model", module="tests.scripted")


@pytest.fixture
def complete(server, tokenizer):
    def create(*pieces, **options):
        prompt = say(tokenizer, *pieces) + CUE
        return server.openai.completions.create(model=None, prompt=prompt, max_tokens=30, **options)

    return create


def post(server, path, **fields):
    return server.http.post(path, json=BODIES[path] | fields)


def refusal(server, path, **fields):
    response = post(server, path, **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize(
    ("pieces", "options", "text"),
    [
        (["a", "<|im_start|>", "b"], {"stop": "<|im_start|>"}, "a"),
        (["a", "\n", "<|im_start|>", "user", "b"], {"stop": "\n<|im_start|>user"}, "a"),
        (["a", "<|im_end|>", "b"], {"stop": "<|im_end|>", "extra_body": {"ignore_eos": True}}, "a"),
        # A token that completes no stop string stays hidden.
        (["a", "<|im_start|>", "b", "<|im_start|>", "user"], {"stop": "<|im_start|>user"}, "ab"),
        (
            ["a", "<|im_start|>", "b", "<|im_start|>", "c"],
            {"stop": "<|im_start|>", "extra_body": {"min_tokens": 3}},
            "ab",
        ),
        (["a", "<|im_start|>", "b"], {"stop": ["start", "<|im_end|>\n"]}, "ab"),
        (["a", "<|im", "_start|>", "b"], {"stop": "<|im_start|>"}, "a"),
    ],
)
def test_stop_strings_that_spell_special_tokens(complete, pieces, options, text):
    [choice] = complete(*pieces, **options).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")
    assert text_of(list(complete(*pieces, **options, stream=True))) == text


@pytest.mark.parametrize("echo", [False, True])
def test_hidden_tokens_take_no_room_in_text_offset(complete, echo):
    pieces = "<|im_start|>", "é", "<|endoftext|>", " cat"
    [choice] = complete(*pieces, logprobs=0, echo=echo).choices
    start = len(choice.text) - len("é cat")
    assert [at - start for at in choice.logprobs.text_offset[-5:]] == [0, 0, 1, 1, 5]
    chunks = complete(*pieces, logprobs=0, echo=echo, stream=True)
    streamed = [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset]
    assert streamed == choice.logprobs.text_offset


def test_a_stop_strings_tokens_point_at_the_end_of_the_text(complete):
    [choice] = complete("The", " cat", " sat", " down", stop=" cat sat down", logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("The", [0, 3, 3, 3])


@pytest.mark.parametrize("name", ["cache_salt", "extra_key"])
@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_only_the_same_salt_shares_a_prefix_cache(server, path, name):
    text = f"{path} {name} " + "A stitch in time saves nine. " * 30
    prompt = {"messages": [HI | {"content": text}]} if path == CHAT else {"prompt": text}

    def cached(salt):
        usage = post(server, path, **prompt, **{name: salt}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached(None)
    assert [cached("a"), cached("b")] == [0, 0]
    assert min(cached("a"), cached("b"), cached(None)) > 100


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("regex", "a+", "response_format"),
        ("ebnf", 'root ::= "a"', "response_format"),
        ("priority", -1, "key"),
        ("return_tokens", True, "return_token_ids"),
        ("json_schema", {}, "response_format"),
        ("lora_path", "pirate", "`model`"),
        ("stop_regex", ["a+"], "`stop`"),
        ("top_n_sigma", 1.5, "`top_p`"),
        ("thinking_token_budget", 0, "reasoning_effort"),
        ("include_reasoning", False, "reasoning_content"),
        ("repeat_last_n", 64, "-1"),
    ],
)
def test_a_field_that_is_not_implemented_names_its_remedy(server, path, name, value, remedy):
    error = refusal(server, path, repeat_penalty=1.1, **{name: value})
    assert error["param"] == name
    assert remedy in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": [HI | {"function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (CHAT, {"messages": [HI, HI | {"tools": [TOOL]}]}, "messages[1].tools"),
        (
            CHAT,
            {"messages": [HI | {"content": [{"video_url": "data:,"}]}]},
            "messages[0].content[0].video_url",
        ),
        (CHAT, {"tools": [TOOL | {"defer_loading": True}]}, "tools[0].defer_loading"),
        (CHAT, {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"properties": {"a": {}}}}},
            "response_format.json_schema.properties",
        ),
        ("/tokenize", {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ("/tokenize", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"parse_special": False}, "parse_special"),
        ("/detokenize", {"skip_special_tokens": True}, "skip_special_tokens"),
    ],
)
def test_inner_objects_and_the_tokenizing_routes_refuse_too(server, path, fields, param):
    assert refusal(server, path, **fields)["param"] == param


def test_neutral_values_and_fields_without_effect_pass(complete):
    fields = {
        **dict.fromkeys(["regex", "ebnf", "lora_path", "stop_regex", "cache_salt"]),
        **dict.fromkeys(["return_token_ids", "no_stop_trim", "cache_prompt"], False),
        **dict.fromkeys(["separate_reasoning", "skip_special_tokens", "store"], True),
        **dict.fromkeys(["priority", "n_probs", "mirostat", "min_keep"], 0),
        **dict.fromkeys(["top_n_sigma", "thinking_token_budget", "id_slot"], -1),
        **dict.fromkeys(["user", "request_id", "prompt_cache_key", "never_heard_of"], "x"),
        "repeat_penalty": 1,
        "repeat_last_n": 64,
        "mirostat_tau": 5,
        "stream_options": {"include_obfuscation": False, "continuous_usage_stats": True},
    }
    assert complete("Hi", extra_body=fields).choices[0].text == "Hi"


@pytest.mark.parametrize(
    ("path", "params"), [(CHAT, chat_create_params), (COMPLETE, completion_create_params)]
)
def test_no_field_of_the_openai_package_goes_unread(server, path, params):
    """A value that fits no field gets a 400 from each one that is honoured or refused."""
    without_effect = {
        "metadata",
        "prediction",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
    names = params.CompletionCreateParamsBase.__annotations__
    unread = {name for name in names if post(server, path, **{name: [[[0]]]}).status_code != 400}
    assert {name for name in unread if not name.startswith("prompt_cache_")} <= without_effect


def test_other_spellings_are_honoured(server, tokenizer, complete):
    def prompt(**fields):
        return post(server, "/tokenize", **fields).json()["prompt"]

    assert prompt(reasoning_effort="none").startswith("[False none]")
    assert prompt(reasoning={"effort": "low"}).startswith("[True low]")
    assert prompt(reasoning={"enabled": False}).startswith("[False ]")
    assert prompt(tools=[TOOL], tool_choice="none") == prompt() != prompt(tools=[TOOL])
    assert "assistant: No.\n" in prompt(messages=[{"role": "assistant", "refusal": "No."}])
    assert prompt(messages=[], content="Hi", add_special=False) == "Hi"
    assert len(complete("Hi", extra_body={"n_cmpl": 2}).choices) == 2
    beside = {"type": "json_schema", "json_schema": {"name": "it"}, "schema": {"const": 7}}
    assert complete("{}", extra_body={"response_format": beside}).choices[0].text == "7"


@pytest.mark.parametrize(
    ("fields", "param", "limit"),
    [
        ({"stop": ["a"] * 65}, "stop", "at most 64"),
        ({"stop": "a" * 1001}, "stop", "at most 1000"),
        ({"stop": ["a" * 1001]}, "stop[0]", "at most 1000"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids", "at most 1024"),
        ({"logit_bias": dict.fromkeys(range(10_001), 1)}, "logit_bias", "at most 10000"),
        ({"tools": [TOOL] * 129}, "tools", "at most 128"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"cache_salt": "a" * 1025}, "cache_salt", "at most 1024"),
    ],
)
def test_each_limit_is_named(server, fields, param, limit):
    with pytest.raises(openai.BadRequestError, match=limit) as caught:
        server.openai.chat.completions.create(model=None, messages=[HI], extra_body=fields)
    assert caught.value.param == param
