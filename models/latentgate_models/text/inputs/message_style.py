"""Puts messages in the form that a template will print. Templates differ in what they expect."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from typing import Literal

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.known import Writer, to_json

TOOL_BRIEF = "You can call these functions:\n{tools}\n\nTo call one, reply in this form:\n{example}"
EXAMPLE = {"name": "the function's name", "arguments": {"an argument": "its value"}}
NO_DETAILS: Json = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class MessageStyle:
    content_parts: bool = False  # content is a list, and never a string
    always_reasoning: bool = False  # each of the assistant's messages must have that field
    # Mistral insists on ids of nine characters, and Kimi's hold the function's name.
    ids: Literal["given", "nine", "named"] = "given"
    text_arguments: bool = False  # as JSON text, and not as an object
    writer: Writer | None = None  # writes calls into `content`, for a template that skips them
    skips_calls: bool = False  # and we have no writer for it
    one_call: bool = False  # in each message
    text_or_reasoning: bool = False  # not both, beside a call
    detailed_tools: bool = False  # each must have a description and parameters
    example: str = ""  # of a call, where the template lists no tools and we must
    named_results: bool = False  # a result must have its function's name
    plain_results: bool = False  # it knows no `tool` role

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        messages = list(self._with_ids(_one_call_each(messages) if self.one_call else messages))
        messages = list(map(self._adapt, messages))
        if self.plain_results:
            messages = _results_from_the_user(messages)
        if self.example and tools:
            listed = "\n".join(to_json(tool["function"]) for tool in tools)
            brief = TOOL_BRIEF.format(tools=listed, example=self.example)
            messages[0]["content"], tools = f"{brief}\n\n{messages[0]['content']}", []
        if self.detailed_tools:
            tools = [tool | {"function": NO_DETAILS | tool["function"]} for tool in tools]
        for message in messages if self.content_parts else ():
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        return messages, tools

    def _with_ids(self, messages: list[Json]) -> Iterator[Json]:
        """Each result goes with its call's id and name, as the template wants them."""
        called: dict[str, tuple[str, str]] = {}  # by the id that was given
        numbers = count()
        for message in messages:
            calls = []
            for call in message.get("tool_calls", []):
                given, name = call.get("id", ""), call["function"]["name"]
                called[given] = self._id(given, name, next(numbers)), name
                calls.append(call | {"id": called[given][0]})
            if message["role"] == "tool":
                given = message.get("tool_call_id", "")
                call_id, name = called.get(given) or (self._id(given, "", 0), "")
                message = message | ({"tool_call_id": call_id} if call_id else {})
                message = ({"name": name} if self.named_results else {}) | message
            yield message | {"tool_calls": calls} if calls else message

    def _id(self, given: str, name: str, number: int) -> str:
        if self.ids == "nine":
            return sha256(given.encode()).hexdigest()[:9]
        return f"functions.{name}:{number}" if self.ids == "named" else given

    def _adapt(self, message: Json) -> Json:
        message, calls = dict(message), message.get("tool_calls", [])
        if calls and self.skips_calls:
            raise ValueError("it would leave out their `tool_calls`, so write those as text")
        if calls and self.text_or_reasoning and message["content"]:
            message.pop("reasoning_content", None)
        if self.always_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        functions = [call["function"] for call in calls]
        if calls and self.writer:
            del message["tool_calls"]
            message["content"] += self.writer(functions)
        elif calls and self.text_arguments:
            texts = [f | {"arguments": _as_text(f["arguments"])} for f in functions]
            message["tool_calls"] = [c | {"function": f} for c, f in zip(calls, texts, strict=True)]
        return message


def _as_text(arguments: Json | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Parallel calls become a turn each, followed by its result."""
    turns: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        calls = message.get("tool_calls", [])
        if message["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting]
            at = ids.index(wanted) if (wanted := message.get("tool_call_id")) in ids else 0
            first = (
                turns.pop() if "tool_calls" in turns[-1] else {"role": "assistant", "content": ""}
            )
            turns.append(first | {"tool_calls": [waiting.pop(at)]})
        elif message["role"] != "tool":
            waiting = list(calls)
        turns.append(message)
    return turns


def _results_from_the_user(messages: list[Json]) -> list[Json]:
    """Results in a row become one turn, since some templates insist that roles alternate."""
    turns: list[Json] = []
    open_turn = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if open_turn and message["role"] == "user":
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append(message)
        open_turn = role == "tool"
    return turns
