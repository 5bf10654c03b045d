"""/v1/responses and /v1/messages through their own clients, with the tokens forced."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter, ValidationError

from latentgate.gateway.api.anthropic.body import MessagesBody
from tests.parrot import save_tokenizer, say
from tests.processes import eventually

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
CLAUDE_WEATHER = {"name": "weather", "input_schema": SCHEMA}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
TURN = f"<think>Hm.</think>Let me see.{CALL % 'Paris'}\n{CALL % 'Åre'}"
OTHER = {"authorization": "Bearer other"}


class Place(BaseModel):
    city: str


class Fleet:
    """Two gateways, and one worker whose model says what its prompt tells it to."""

    def __init__(self, cluster, folder):
        self.model, self.tokenizer = str(folder), save_tokenizer(folder, "qwen")
        url, keys = cluster.redis().url, ("--api-key", "key", "--api-key", "other")
        self.worker = cluster.worker(url, folder, module="tests.scripted")
        self.server, self.second = (cluster.gateway(url, *keys, key="key") for _ in range(2))
        self.server.wait_for_workers(self.model)
        self.responses = self.server.openai.responses
        self.messages = anthropic.Anthropic(
            base_url=self.server.url, api_key="key", max_retries=0
        ).messages

    def say(self, *pieces, **options):
        return say(self.tokenizer, *pieces, **options)

    def ask(self, *pieces, then=None, **fields):
        turns = [{"role": "user", "content": self.say(*pieces, then=then)}]
        return {"model": self.model, "messages": turns, "max_tokens": 200} | fields

    def chat_tokens(self, messages, **fields):
        return self.server.http.post("/tokenize", json={"messages": messages} | fields).json()[
            "count"
        ]


@pytest.fixture(scope="module")
def fleet(module_cluster, tmp_path_factory):
    return Fleet(module_cluster, tmp_path_factory.mktemp("parrot"))


def gist(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_a_response_whole_and_streamed(fleet):
    fields = {"model": fleet.model, "input": fleet.say(TURN), "tools": [WEATHER]}
    whole = fleet.responses.create(**fields)
    Response.model_validate(whole.model_dump(warnings=False))
    assert gist(whole) == [
        ("reasoning", "Hm."),
        ("message", "Let me see."),
        ("function_call", '{"city": "Paris"}'),
        ("function_call", '{"city": "Åre"}'),
    ]
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 3)
    events = list(fleet.responses.create(**fields, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and gist(events[-1].response) == gist(whole)
    for index, (_, text) in enumerate(gist(whole)):
        own = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        assert "".join(event.delta for event in own) == text


def test_three_ways_to_go_on_give_the_prompt_of_the_same_chat(fleet):
    question = {"role": "user", "content": fleet.say(TURN)}
    shared = {"model": fleet.model, "tools": [WEATHER]}
    first = fleet.responses.create(**shared, input=[question], instructions="Not carried over.")
    calls, answer = first.output[2:], fleet.say("Sunny.")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": answer} for c in calls
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    reply = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
    reply["tool_calls"] = [{"function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    tools = [{"function": {"name": "weather", "parameters": SCHEMA}}]
    chat = [question, reply, *[{"role": "tool", "content": answer}] * 2]
    for fields in (
        {"input": results, "previous_response_id": first.id},
        {"input": [question, *first.output, *results]},
        {"input": [question, *references, *results]},
    ):
        response = fleet.second.openai.responses.create(**shared, **fields)
        assert response.output_text == "Sunny."
        assert response.usage.input_tokens == fleet.chat_tokens(chat, tools=tools)
        counted = fleet.responses.input_tokens.count(**shared, **fields)
        assert counted.input_tokens == response.usage.input_tokens


def test_structured_output_and_a_cut_response(fleet):
    said = fleet.say('{"city": "Paris"}')
    parsed = fleet.responses.parse(model=fleet.model, input=said, text_format=Place)
    assert parsed.output_parsed == Place(city="Paris")
    cut = fleet.responses.create(model=fleet.model, input=said, max_output_tokens=2)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_a_stored_response_is_its_keys_until_deleted(fleet):
    fields = {"model": fleet.model, "input": fleet.say("Hi."), "metadata": {"a": "b"}}
    kept, gone = (fleet.responses.create(**fields, store=store) for store in (True, False))
    assert fleet.second.openai.responses.retrieve(kept.id) == kept
    assert fleet.server.http.get(f"/v1/responses/{kept.id}", headers=OTHER).status_code == 404
    fleet.responses.delete(kept.id)
    for each in kept, gone:
        with pytest.raises(openai.NotFoundError):
            fleet.responses.create(**fields, previous_response_id=each.id)


def test_a_background_stream_resumes_elsewhere_and_is_cancelled(fleet):
    fields = {"model": fleet.model, "input": fleet.say("Go", then=" on"), "background": True}
    with fleet.responses.create(**fields, stream=True) as stream:
        seen = [next(stream) for _ in range(8)]
    name, second = seen[0].response.id, fleet.second.openai.responses
    with second.retrieve(name, stream=True, starting_after=5) as stream:
        assert [next(stream), next(stream)] == seen[6:]
    assert second.retrieve(name).status == "in_progress"
    assert second.cancel(name).status == "cancelled"
    assert list(second.retrieve(name, stream=True))[-1].type == "response.failed"
    name = fleet.responses.create(**fields, max_output_tokens=3).id
    assert eventually(lambda: second.retrieve(name).usage).output_tokens == 3


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"conversation": "conv_1"}, "previous_response_id"),
        ("responses", {"input": [{"type": "computer_call"}]}, "input[0].type"),
        ("responses", {"input": [{"content": "no role"}]}, "role"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs"),
        ("responses", {"n": 2}, "`n`"),
        ("responses", {"temperature": -1}, "temperature"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("messages", {"max_tokens": 10**6, "stream": True}, "max_tokens"),
    ],
)
def test_refusals(fleet, path, fields, named):
    body = fleet.ask("Hi") if path == "messages" else {"input": "Hi"}
    reply = fleet.server.http.post(f"/v1/{path}", json=body | fields)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == (path == "messages")


def test_a_message_whole_and_streamed_and_its_tool_results(fleet):
    fields = fleet.ask(TURN, tools=[CLAUDE_WEATHER], thinking={"type": "adaptive"})
    whole = fleet.messages.create(**fields)
    anthropic.types.Message.model_validate(whole.to_dict())
    with fleet.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "Let me see.",
            "tool_use",
        )
        assert [call.input for call in calls] == [{"city": "Paris"}, {"city": "Åre"}]
        usage = message.usage
        counted = fleet.messages.count_tokens(**{k: fields[k] for k in fields if k != "max_tokens"})
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": fleet.say("Sunny.")} for c in calls
    ]
    fields["messages"] += [
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    last = fleet.messages.create(**fields, system=[{"type": "text", "text": "Be brief."}])
    assert (last.content[0].text, last.stop_reason) == ("Sunny.", "end_turn")


def test_how_a_message_ends(fleet):
    stopped = fleet.messages.create(**fleet.ask("One. Two.", stop_sequences=["x", " Tw"]))
    assert (stopped.content[0].text, stopped.stop_reason) == ("One.", "stop_sequence")
    assert stopped.stop_sequence == " Tw"
    cut = fleet.messages.create(**fleet.ask(CALL % "Paris", tools=[CLAUDE_WEATHER], max_tokens=14))
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
    forced = fleet.messages.create(**fleet.ask('{"city": "Paris"} and more', output_config=wanted))
    assert json.loads(forced.content[0].text) == {"city": "Paris"}


def test_anthropics_error_bodies(fleet):
    stranger = anthropic.Anthropic(base_url=fleet.server.url, api_key="wrong")
    with pytest.raises(anthropic.AuthenticationError) as refused:
        stranger.messages.create(**fleet.ask("Hi"))
    with pytest.raises(anthropic.NotFoundError) as missing:
        fleet.messages.create(**fleet.ask("Hi", model="claude"))
    kinds = [each.value.body["error"]["type"] for each in (refused, missing)]
    assert kinds == ["authentication_error", "not_found_error"]


def test_both_streams_outlive_their_worker(fleet):
    words, expected = {"then": " on"}, "Go" + " on" * 399
    fields = {"model": fleet.model, "input": fleet.say("Go", **words), "max_output_tokens": 400}
    with (
        fleet.responses.stream(**fields) as response,
        fleet.messages.stream(**fleet.ask("Go", **words, max_tokens=400)) as message,
    ):
        first = next(message.text_stream)
        fleet.worker.kill()
        fleet.worker.start()
        assert first + "".join(message.text_stream) == expected
        deltas = [event.delta for event in response if event.type == "response.output_text.delta"]
    assert "".join(deltas) == expected
    assert fleet.worker.output().count("replayed=") - fleet.worker.output().count("replayed=0") == 2


def test_a_turns_blocks_of_reasoning_are_joined_and_counted_before_they_are_read():
    def chat(blocks):
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": "Go on."}]
        return MessagesBody(messages=turns).chat()

    blocks = [{"type": "thinking", "thinking": f"{i} "} for i in range(20_000)]
    assert chat(blocks[:3]).messages[0].reasoning_content == "0 1 2 "
    with pytest.raises(ValidationError, match="at most 20000"):
        chat(blocks)
