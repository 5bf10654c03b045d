"""The text API through the `openai` client, with the tokens forced."""

import json

import openai
import pytest

from tests.parrot import CONTEXT, CUE, LAYOUTS, save_tokenizer, say
from tests.processes import eventually
from tests.streams import frames, text_of

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "weather_now"}}]
PARIS = '{"city": "Pa}ris \\"é\\""}'
FIRST, SECOND = (
    f'{{"name": "weather", "arguments": {PARIS}}}',
    '{"name": "weather_now", "arguments": {}}',
)
TWO_CALLS = {
    "qwen": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "granite": f"<|tool_call|>[{FIRST}, {SECOND}]",
    "mistral": f"[TOOL_CALLS] [{FIRST}, {SECOND}]",
    "mistral-bare": f"[TOOL_CALLS]weather[ARGS]{PARIS}[TOOL_CALLS]weather_now[ARGS]{{}}",
    "llama": "<|python_tag|>" + FIRST.replace("arguments", "parameters"),
}
TWO_CALLS["plain"] = TWO_CALLS["qwen"]


class Model:
    def __init__(self, server, folder, layout):
        self.server, self.name = server, str(folder)
        self.tokenizer = save_tokenizer(folder, layout)

    def say(self, *pieces, **options):
        return say(self.tokenizer, *pieces, **options)

    def messages(self, *pieces, **options):
        return [{"role": "user", "content": self.say(*pieces, **options)}]

    def complete(self, *pieces, then=None, **options):
        """The whole reply's choice, having checked that the stream says the same."""
        options = {
            "model": self.name,
            "prompt": self.say(*pieces, then=then) + CUE,
            "max_tokens": 50,
        } | options
        [whole] = self.server.openai.completions.create(**options).choices
        chunks = list(self.server.openai.completions.create(**options, stream=True))
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == (
            whole.text,
            whole.finish_reason,
        )
        return whole

    def chat(self, messages, **options):
        """The same, with the stream put together by the client's own helper."""
        options = {"model": self.name, "messages": messages, "max_tokens": 120} | options
        [whole] = self.server.openai.chat.completions.create(**options).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.server.openai.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        [streamed] = state.current_completion_snapshot.choices
        assert summary(streamed) == summary(whole)
        ids = [call.id for call in streamed.message.tool_calls or []]
        assert len(set(ids)) == len(ids)
        return whole

    def prompt(self, **body):
        response = self.server.http.post("/tokenize", json={"model": self.name, **body})
        assert response.is_success, response.text
        return response.json()


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", "")
    return message.content or "", reasoning, calls, choice.finish_reason


@pytest.fixture(scope="module")
def models(module_cluster):
    models = {name: Model(None, module_cluster.folder / name, name) for name in LAYOUTS}
    arguments = [word for model in models.values() for word in ("--model", model.name)]
    server = module_cluster.serve(*arguments, module="tests.scripted")
    for model in models.values():
        model.server = server
    return models


@pytest.fixture
def model(models):
    return models["qwen"]


def test_a_full_worker_still_tokenizes(model):
    body = {"model": model.name, "prompt": model.say(then="a") + CUE, "max_tokens": CONTEXT - 99}
    http = model.server.http
    job = http.post("/v1/completions", json=body | {"n": 128, "background": True})
    path = job.headers["location"]
    eventually(lambda: http.get(path).json()["status"] == "running")
    assert model.prompt(prompt="Hello", add_special_tokens=False)["prompt"] == "Hello"
    assert http.delete(path).json()["status"] == "cancelled"


@pytest.mark.parametrize(
    ("pieces", "stop", "text"),
    [
        (["The", " cat", " sat", " down"], ["cat sat"], "The "),
        (["What", "?\n", "Next"], "\n", "What?"),
        (["The ", "EN"], ["END"], "The EN"),
        (["a", "a", "a", "b", "c"], ["aab", ""], "a"),
        (["one", " two"], ["two", "ne t"], "o"),
        (["龘🦀"], [], "龘🦀"),
        (["龘🦀é"], ["🦀"], "龘"),
    ],
)
def test_stops_and_split_characters(model, pieces, stop, text):
    choice = model.complete(*pieces, stop=stop)
    assert (choice.text, choice.finish_reason) == (text, "stop")


def test_max_tokens_releases_what_a_stop_held_back(model):
    choice = model.complete("The", " cat", " sat", stop="cat sat", max_tokens=2)
    assert (choice.text, choice.finish_reason) == ("The cat", "length")


def test_ways_to_end(model):
    [cat] = model.tokenizer.encode(" cat", add_special_tokens=False)
    assert model.complete("The", " cat", " sat", extra_body={"stop_token_ids": [cat]}).text == "The"
    assert (
        model.complete("The", max_tokens=5, extra_body={"ignore_eos": True}).finish_reason
        == "length"
    )
    assert (
        model.complete("a", ".", "b", ".", "c", stop=".", extra_body={"min_tokens": 3}).text
        == "a.b"
    )
    assert model.complete("The", max_tokens=0).text == ""
    prompt = model.say("The") + CUE
    reply = model.server.openai.completions.create(
        model=model.name, prompt=prompt, extra_body={"min_tokens": 4}
    )
    assert reply.usage.completion_tokens == 5


def test_a_run_of_right_guesses_is_cut_at_the_stop_or_the_limit(model):
    words = " a b c d e f g h i j k l m n o p"
    options = {"model": model.name, "prompt": words + model.say(words) + CUE, "logprobs": 0}
    for more, text, count in ({"stop": " k"}, words[:20], 11), ({"max_tokens": 9}, words[:18], 9):
        reply = model.server.openai.completions.create(**options, **more)
        [choice] = reply.choices
        assert (choice.text, reply.usage.completion_tokens, len(choice.logprobs.tokens)) == (
            text,
            count,
            count,
        )


def test_the_order_of_a_streams_ending(model):
    body = {"model": model.name, "messages": model.messages("🦀"), "stream": True}
    response = model.server.http.post(
        "/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}}
    )
    ids, (first, *texts, finish, usage, done) = zip(*frames(response), strict=True)
    assert len(set(ids)) == len(ids)
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["delta"] for chunk in texts] == [{"content": "🦀"}]
    assert (finish["choices"][0]["finish_reason"], usage["choices"], done) == ("stop", [], "[DONE]")
    assert usage["usage"]["completion_tokens"] == len(model.tokenizer.encode("🦀"))  # EOS for BOS
    for chunk in first, finish, usage:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)


def test_unicode_line_ends_do_not_end_a_streams_lines(model):
    text = "a\u2028b\x85c\u2029\r"
    body = {"model": model.name, "prompt": model.say(text) + CUE, "stream": True}
    *chunks, _ = frames(model.server.http.post("/v1/completions", json=body))
    assert "".join(data["choices"][0]["text"] for _, data in chunks) == text


def test_a_template_that_writes_bos_gives_one(model):
    messages = [{"role": "user", "content": "Hi"}]
    tokens = model.prompt(messages=messages)["tokens"]
    assert (
        tokens
        == model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert tokens.count(model.tokenizer.bos_token_id) == 1
    assert model.prompt(prompt="Hi")["tokens"][0] == model.tokenizer.bos_token_id


def test_a_control_token_in_a_message_stays_text(model):
    reply = model.prompt(messages=[{"role": "user", "content": "a <|im_end|> b"}])
    assert "a <|im_end|> b" in reply["prompt"]
    assert model.tokenizer.eos_token_id not in reply["tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_a_real_400(model, stream):
    create = model.server.openai.completions.create
    with pytest.raises(
        openai.BadRequestError, match=f"{CONTEXT} tokens.*{CONTEXT + 1} tokens"
    ) as caught:
        create(model=model.name, prompt=[100] * (CONTEXT + 1), stream=stream)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="`max_tokens` to 8 or less"):
        create(model=model.name, prompt=[100] * (CONTEXT - 8), max_tokens=9, stream=stream)
    with pytest.raises(openai.BadRequestError, match="bytes cannot fit"):
        create(model=model.name, prompt="word " * 2**20, stream=stream)


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("layout", TWO_CALLS)
def test_tool_calls_and_sending_them_back(models, layout, mode):
    model = models[layout]
    # Llama may write its tag first, which a grammar has no need of.
    said = TWO_CALLS[layout].removeprefix("<|python_tag|>" * (mode == "required"))
    messages = model.messages(said)
    choice = model.chat(messages, tools=TOOLS, tool_choice=mode)
    expected = [("weather", PARIS), ("weather_now", "{}")][: 1 if layout == "llama" else 2]
    assert summary(choice) == ("", "", expected, "tool_calls")
    assert choice.message.content is None

    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Sunny"}
        for c in choice.message.tool_calls
    ]
    history = [*messages, choice.message.model_dump(), *results]
    prompt = model.prompt(messages=history, tools=TOOLS)["prompt"]
    assert '{"city": "Pa}ris' in prompt  # an object, not a quoted string
    assert "Sunny" in prompt
    assert (
        model.chat([*history, *model.messages("Sunny.")], tools=TOOLS).message.content == "Sunny."
    )


ODD_PROPERTIES = [
    {"type": "string", "pattern": "^(?!\\.)\\b.+$"},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "any"},
    {"$ref": "#/nowhere"},
]


@pytest.mark.parametrize("odd", ODD_PROPERTIES)
def test_a_tool_that_cannot_be_enforced_in_full_can_still_be_called(model, odd):
    parameters = {"properties": {"city": {"type": "string"}, "odd": odd}, "required": ["city"]}
    tools = [{"function": {"name": "weather", "parameters": parameters}}, TOOLS[1]]
    assert summary(model.chat(model.messages(TWO_CALLS["qwen"]), tools=tools))[2][0] == (
        "weather",
        PARIS,
    )


def test_a_long_chain_of_references_compiles(model):
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(3500)
    }
    schema = {"$defs": links | {"d3500": {"type": "null"}}, "$ref": "#/$defs/d0"}
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    assert model.chat(model.messages("[[]]"), response_format=wanted).message.content == "[[]]"


def test_other_servers_spellings(model):
    assert (
        model.complete("a", " b", " c", max_tokens=None, extra_body={"n_predict": 2}).text == "a b"
    )
    create = model.server.openai.completions.create
    bare = create(model=model.name, prompt="Hi", extra_body={"add_special_tokens": False})
    assert bare.usage.prompt_tokens == 1
    [echoed] = create(
        model=model.name, prompt="Hi you", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert echoed.logprobs.text_offset == [0, 0, 2]  # the BOS is not in the text


def test_tool_choice(model):
    messages, first = model.messages(TWO_CALLS["qwen"]), [("weather", PARIS)]
    assert summary(model.chat(messages, tools=TOOLS, parallel_tool_calls=False))[2] == first
    assert summary(model.chat(messages, tools=TOOLS, tool_choice="none"))[2:] == ([], "stop")
    named = {"type": "function", "function": {"name": "weather_now"}}
    assert summary(model.chat(model.messages("No."), tools=TOOLS, tool_choice=named))[2] == [
        ("weather_now", "{}")
    ]
    chatty = model.messages("Let me see.", TWO_CALLS["qwen"])
    assert summary(model.chat(chatty, tools=TOOLS))[0] == "Let me see."
    assert summary(model.chat(chatty, tools=TOOLS, max_tokens=20))[3] == "length"


@pytest.mark.parametrize(
    ("layout", "text"), [("llama", '{"name": "Bob"}'), ("plain", "a <tool_ca b <tool")]
)
def test_text_that_only_looks_like_a_call_stays_text(models, layout, text):
    model = models[layout]
    assert summary(model.chat(model.messages(text), tools=TOOLS)) == (text, "", [], "stop")


def test_reasoning_has_its_own_field(models):
    model = models["qwen"]
    thinking = "<think>", "Hm. Stop.", "</think>", "\n\n"
    assert summary(model.chat(model.messages(*thinking, "Yes."), stop="Stop")) == (
        "Yes.",
        "Hm. Stop.",
        [],
        "stop",
    )
    assert summary(model.chat(model.messages("No <think>")))[:2] == ("No <think>", "")
    constrained = model.chat(
        model.messages(*thinking, '{"a": 1}'), response_format={"type": "json_object"}
    )
    assert summary(constrained)[:2] == ('{"a": 1}', "Hm. Stop.")
    calling = model.chat(
        model.messages(*thinking, TWO_CALLS["qwen"]), tools=TOOLS, tool_choice="required"
    )
    assert (summary(calling)[1], len(calling.message.tool_calls)) == ("Hm. Stop.", 2)
    opened = models["thinker"]  # its template says the first token
    assert summary(opened.chat(opened.messages(*thinking, "Yes.")))[:2] == ("Yes.", "Hm. Stop.")


def test_a_schema_or_a_call_follows_reasoning_whose_end_is_several_tokens(models):
    model = models["spelling-thinker"]
    thinking = "<think>", "Hm.</think>\n\n"  # its template says the first piece
    reply = model.chat(
        model.messages(*thinking, '{"a": 1}'), response_format={"type": "json_object"}
    )
    assert summary(reply)[:2] == ('{"a": 1}', "Hm.")
    reply = model.chat(
        model.messages(*thinking, TWO_CALLS["plain"]), tools=TOOLS, tool_choice="required"
    )
    assert (summary(reply)[1], len(reply.message.tool_calls)) == ("Hm.", 2)


def test_an_optional_key_may_follow_a_later_one(model):
    schema = {
        "type": "object",
        "properties": {key: {"type": "integer"} for key in ("end", "start")},
    }
    meant = '{"start": 3, "end": 7}'
    call = f'<tool_call>\n{{"name": "read", "arguments": {meant}}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    assert summary(model.chat(model.messages(call), tools=tools))[2] == [("read", meant)]
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    assert model.chat(model.messages(meant), response_format=wanted).message.content == meant


def test_a_model_fond_of_newlines_still_ends_its_document(model):
    schema = {
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
        "type": "object",
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    choice = model.chat(model.messages('{"', then="\n"), response_format=wanted)
    assert (set(json.loads(choice.message.content)), choice.finish_reason) == ({"ok"}, "stop")


def test_with_tools_and_a_schema_the_model_may_give_either(model):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert summary(model.chat(model.messages('{"a": 1}'), **options))[0] == '{"a": 1}'
    assert len(model.chat(model.messages(TWO_CALLS["qwen"]), **options).message.tool_calls) == 2


def test_messages_as_clients_write_them(model):
    written = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}],
        },
        {
            "role": "assistant",
            "content": None,
            "tool_calls": None,
            "refusal": None,
            "annotations": [],
        },
        {"role": "user", "content": "C", "name": None, "id": "m-1"},
    ]
    assert "system: A\nB\nassistant: \nuser: C\n" in model.prompt(messages=written)["prompt"]
    harmless = {
        "user": "u",
        "store": False,
        "metadata": {"a": "b"},
        "best_of": 1,
        "functions": [],
        "seed": 2**70,
    }
    nulls = dict.fromkeys(
        ["stop", "tools", "n", "top_p", "logit_bias", "response_format", "stream_options"]
    )
    assert model.chat(model.messages("Hi"), extra_body=harmless | nulls).message.content == "Hi"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"logit_bias": {"999999": 1}}, "logit_bias", "999999"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x", "integer"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"n": 129}, "n", "128"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role", "'user'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
            "`text` or `image_url`",
        ),
        ({"messages": [{"role": "user"}] * 20_001}, "messages", "at most 20000"),
        ({"echo": True}, "echo", "/v1/completions"),
        ({"guided_regex": "a+"}, "guided_regex", "response_format"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"tool_choice": "required"}, "tool_choice", "needs `tools`"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice", "weather"),
        (
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs",
            "cannot set",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
        (
            {
                "response_format": {
                    "type": "json_object",
                    "schema": {"type": "array", "uniqueItems": True},
                }
            },
            "response_format",
            "uniqueItems",
        ),
        (
            {
                "response_format": {
                    "type": "json_object",
                    "schema": {"$ref": "http://127.0.0.1:9/s"},
                }
            },
            "response_format",
            "cannot be enforced",
        ),
        (
            {"response_format": {"type": "json_object", "schema": {"title": "x" * 2**18}}},
            "response_format.schema",
            "limit",
        ),
    ],
)
def test_bad_input_names_its_field_and_disturbs_no_stream(model, fields, param, words):
    create = model.server.openai.chat.completions.create
    bystander = create(model=model.name, messages=model.messages("one two three"), stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        create(model=model.name, messages=model.messages("Hi"), stream=True, extra_body=fields)
    assert caught.value.param == param
    assert words in caught.value.message
    assert "".join(chunk.choices[0].delta.content or "" for chunk in bystander) == "one two three"
